"""A template imports this, so that replicas share what each would build for its first answer."""

import contextlib

from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse

ModelMessagesTypeAdapter.rebuild()
# A search that finds nothing compiles the patterns of the price table.
for _url in (None, "http://unknown.invalid"):
    with contextlib.suppress(LookupError, ValueError):
        ModelResponse([], model_name="unknown", provider_url=_url).cost()
