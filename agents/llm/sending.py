"""One request to one model: within the provider's limits, retried, streamed and counted."""

import asyncio
import random
from collections.abc import Callable
from http import HTTPStatus
from itertools import count
from time import monotonic

from pydantic_ai.capabilities import TRANSIENT_MODEL_ERRORS
from pydantic_ai.exceptions import (
    ModelAPIError,
    ModelConnectionError,
    ModelHTTPError,
    ModelRateLimitError,
    ModelRequestTimeout,
)
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
)
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings, merge_model_settings

from covey.agents import metrics
from covey.agents.chat.voice import stats_here
from covey.agents.errors import ModelRefused
from covey.agents.llm.endpoints import Target
from covey.agents.llm.gate import Paused
from covey.agents.llm.ledger import LONGEST_REQUEST
from covey.agents.llm.options import ModelOptions
from covey.runtime.lifecycle import backoff

FILTERED = "A content filter stopped it."
# Seconds. However long a provider asks for, it is tried again after this.
_LONGEST_PAUSE = 3600.0

# Called at each attempt, it gives the function that hears that attempt's text.
Listen = Callable[[], Callable[[str], None]]


def _may_pass(error: ModelAPIError) -> bool:
    """As OpenAI's and Anthropic's own clients judge it. To them, 409 is a lock that timed out."""
    if isinstance(error, ModelHTTPError):
        if error.provider_retry_hint is not None:
            return error.provider_retry_hint
        if error.status_code == HTTPStatus.CONFLICT:
            return True
    return isinstance(error, (*TRANSIENT_MODEL_ERRORS, ModelRequestTimeout))


class Sender(WrapperModel):
    """It streams on its own and returns whole responses, so a broken stream can be retried."""

    def __init__(self, target: Target, options: ModelOptions, listen: Listen) -> None:
        super().__init__(target.model)
        self._target, self._options, self._listen = target, options, listen

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        settings = merge_model_settings(self._target.settings, model_settings)
        name, stats = self.model_name, stats_here()
        for attempt in count(1):
            asked = monotonic()
            try:
                async with self._target.gate.admission(name, self._options.max_wait):
                    sent, outcome = monotonic(), "cancelled"
                    stats.add(metrics.LIMIT_WAIT, name, by=sent - asked)
                    try:
                        response = await self._send(messages, settings, model_request_parameters)
                        outcome = "answered"
                        return response
                    except ModelAPIError as error:
                        limited = isinstance(error, ModelRateLimitError)
                        outcome = "rate_limited" if limited else "failed"
                        delay = await self._recover(error, attempt)
                    finally:
                        stats.add(metrics.REQUESTS, name, outcome)
                        stats.observe(metrics.REQUEST_TIME, name, value=monotonic() - sent)
            except Paused as pause:
                raise ModelRateLimitError(name, str(pause)) from None
            await asyncio.sleep(delay)
        raise AssertionError

    async def _recover(self, error: ModelAPIError, attempt: int) -> float:
        """How long this request must wait on its own. What concerns everyone goes to the gate."""
        if isinstance(error.body, dict) and error.body.get("code") == "content_filter":
            raise ModelRefused(f"{self.model_name} refused. {FILTERED} Reword the request.")
        if not _may_pass(error):
            raise error
        delay = backoff(attempt, first=0.5, longest=8.0) * random.uniform(0.75, 1)
        if error.retry_after is not None or isinstance(error, ModelRateLimitError):
            pause = delay if error.retry_after is None else error.retry_after
            await self._target.gate.pause(self.model_name, min(pause, _LONGEST_PAUSE))
            delay = 0
        if attempt > self._options.retries:
            raise error
        return delay

    async def _send(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> ModelResponse:
        # A schema constrains what the model can write, while a call of an output tool is only
        # asked for. But with a schema in force, many servers cannot call any other tool.
        if self.profile.get("supports_json_schema_output") and not parameters.function_tools:
            parameters = parameters.with_default_output_mode("native")
        try:
            async with asyncio.timeout(LONGEST_REQUEST):
                if not (self._options.stream and parameters.output_mode == "text"):
                    return await self.wrapped.request(messages, settings, parameters)
                hear = self._listen()
                async with self.wrapped.request_stream(messages, settings, parameters) as stream:
                    async for event in stream:
                        if text := _text_of(event):
                            hear(text)
                    response = stream.get()
        except TimeoutError:
            raise ModelAPIError(self.model_name, "The request did not end in time.") from None
        if response.state == "incomplete":
            raise ModelConnectionError(self.model_name, "The stream ended before the answer did.")
        return response


def _text_of(event: object) -> str:
    match event:
        case PartStartEvent(part=TextPart(content=text)):
            return text
        case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
            return text
    return ""
