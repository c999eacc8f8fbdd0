"""A LangGraph program's values as JSON, for readers that do not have the graph. No I/O.

Nothing is ever loaded from this form, so what JSON cannot hold is shown as its `repr`.
"""

from typing import Any

import msgspec
from langchain_core.messages import BaseMessage, BaseMessageChunk
from langgraph.types import Send
from pydantic import BaseModel

from covey.protocol.marks import well_formed
from covey.workflows.messages import CHAT_ROLES


def plain_message(message: BaseMessage) -> dict[str, Any]:
    """It has the `role` of covey's own messages, beside LangChain's `type`."""
    kind = message.type
    if isinstance(message, BaseMessageChunk):
        kind = kind.removesuffix("MessageChunk").lower()
    fields = {k: v for k, v in vars(message).items() if k == "content" or not _is_empty(v)}
    return {"role": CHAT_ROLES.get(kind, kind), **fields}


def _is_empty(value: Any) -> bool:
    """A tool's artifact may be an array, which has no truth value."""
    return isinstance(value, str | list | dict | None) and not value


def _simplify(value: Any) -> Any:
    if isinstance(value, BaseMessage):
        return plain_message(value)
    if isinstance(value, BaseModel):
        return value.model_dump()
    if isinstance(value, Send):
        return {"node": value.node, "arg": value.arg}
    # msgspec refuses subclasses of these, such as the `text` of a LangChain message.
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    return repr(value)


_encode = msgspec.json.Encoder(enc_hook=_simplify).encode


def to_json(value: Any) -> bytes:
    try:
        return _encode(value)
    except (TypeError, ValueError, OverflowError):  # It has odd keys or lone surrogates.
        return _encode(_mended(value))


def _mended(value: Any) -> Any:
    if isinstance(value, BaseModel):
        value = _simplify(value)
    if isinstance(value, dict):
        return {well_formed(str(key)): _mended(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_mended, value))
    if value is None or isinstance(value, int | float):
        return value
    return well_formed(value if isinstance(value, str) else repr(value))
