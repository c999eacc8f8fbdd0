"""One request to one model: within the provider's limits, retried, streamed and counted."""

import asyncio
import contextlib
import json
import random
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from itertools import count
from time import monotonic
from typing import Any, Protocol

from pydantic_ai.capabilities import TRANSIENT_MODEL_ERRORS
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.exceptions import (
    ModelAPIError,
    ModelConnectionError,
    ModelHTTPError,
    ModelRateLimitError,
    ModelRequestTimeout,
    ModelServerError,
)
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ToolCallPart,
    ToolCallPartDelta,
)
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings, merge_model_settings
from pydantic_ai.usage import RequestUsage

from covey.agents import metrics
from covey.agents.chat.emitter import stats_here
from covey.agents.errors import ModelRefused
from covey.agents.llm.endpoints import Target
from covey.agents.llm.fitting import size_of, tokens_in
from covey.agents.llm.options import ModelOptions
from covey.agents.llm.pricing import cost_of
from covey.agents.llm.rate_limiter import ProviderPaused
from covey.agents.secrets import explain
from covey.runtime.core.durations import backoff

FILTERED = "A content filter stopped it."
# Seconds. However long a provider asks for, it is tried again after this.
_LONGEST_PAUSE = 3600.0


class Listener(Protocol):
    """Hears how a request is going."""

    reads_output: bool  # whether it wants a structured answer as it forms
    goes_on: bool  # whether a later request may begin with this one's messages

    def attempt(self) -> Callable[[str], None]:
        """Begin an attempt, and return the callback for its streamed text."""

    def waiting(self, model: str, seconds: float | None) -> None: ...

    def retrying(self, model: str, reason: str, seconds: float, fallback: str) -> None: ...


def overhead_of(parameters: ModelRequestParameters) -> int:
    """The tokens of a request, apart from its messages."""
    instructions = [part.content for part in parameters.instruction_parts or ()]
    tools = [
        f"{tool.name}{tool.description}{json.dumps(tool.parameters_json_schema)}"
        for tool in (*parameters.function_tools, *parameters.output_tools)
    ]
    return sum(map(tokens_in, instructions + tools))


def _is_transient(error: ModelAPIError) -> bool:
    """Judge as OpenAI's and Anthropic's clients do. To them, 409 is a lock that timed out."""
    if isinstance(error, ModelHTTPError):
        if error.provider_retry_hint is not None:
            return error.provider_retry_hint
        if error.status_code == HTTPStatus.CONFLICT:
            return True
    return isinstance(error, (*TRANSIENT_MODEL_ERRORS, ModelRequestTimeout))


def _wait_asked(error: ModelAPIError) -> float:
    """In seconds, or 0. The providers' clients also take a fraction, which pydantic-ai does not."""
    if error.retry_after is None and isinstance(error, ModelHTTPError):
        with contextlib.suppress(ValueError):
            return max(0.0, float((error.headers or {}).get("retry-after", "")))
    return error.retry_after or 0.0


class Sender(WrapperModel):
    """It streams on its own and returns whole responses, so a broken stream can be retried."""

    def __init__(
        self, target: Target, options: ModelOptions, listener: Listener, fallback: str
    ) -> None:
        super().__init__(target.model)
        self._target, self._options = target, options
        self._listener, self._fallback = listener, fallback

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        settings = merge_model_settings(self._target.settings, model_settings) or {}
        if self._target.caches_by_default:
            # Writing to the cache costs extra, so messages that no request repeats are left out.
            settings = {**settings, "cache": {"messages": self._listener.goes_on}}
        try:
            response = await self._retried(messages, settings, model_request_parameters)
        except ModelAPIError as error:
            if self._fallback:
                stats_here().add(metrics.FALLBACKS, self.model_name)
                self._listener.retrying(self.model_name, explain(error), 0.0, self._fallback)
            raise
        if not response.usage.total_tokens:  # Budgets need an estimate if none is reported.
            sent = size_of(messages) + overhead_of(model_request_parameters)
            response.usage = RequestUsage(input_tokens=sent, output_tokens=size_of([response]))
        response.usage.cost = cost_of(response, self.wrapped, self._target.price)
        return response

    async def _retried(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings,
        parameters: ModelRequestParameters,
    ) -> ModelResponse:
        name, stats = self.model_name, stats_here()
        on_wait = partial(self._listener.waiting, name)
        # Prometheus sees a first failure only if its series was at zero before.
        if self._fallback:
            stats.add(metrics.FALLBACKS, name, by=0)
        for failure in ("failed", "rate_limited"):
            stats.add(metrics.REQUESTS, name, failure, by=0)
        for attempt in count(1):
            asked = monotonic()
            try:
                async with self._target.limiter.admission(name, self._options.max_wait, on_wait):
                    sent, outcome = monotonic(), "cancelled"
                    stats.add(metrics.LIMIT_WAIT, name, by=sent - asked)
                    try:
                        response = await self._send(messages, settings, parameters)
                        outcome = "answered"
                        return response
                    except ModelAPIError as error:
                        limited = isinstance(error, ModelRateLimitError)
                        outcome = "rate_limited" if limited else "failed"
                        stats.add(metrics.ERRORS, name, type(error).__name__)
                        delay = await self._recover(error, attempt)
                    finally:
                        stats.add(metrics.REQUESTS, name, outcome)
                        stats.observe(metrics.REQUEST_TIME, name, value=monotonic() - sent)
            except ProviderPaused as pause:
                raise ModelRateLimitError(name, str(pause)) from None
            await asyncio.sleep(delay)
        raise AssertionError

    async def _recover(self, error: ModelAPIError, attempt: int) -> float:
        """Return the delay before a retry. A provider's pause goes to the shared rate limiter."""
        if isinstance(error.body, dict) and error.body.get("code") == "content_filter":
            raise ModelRefused(f"{self.model_name} refused. {FILTERED} Reword the request.")
        if not _is_transient(error):
            raise error
        delay = backoff(attempt, first=0.5, longest=8.0) * random.uniform(0.75, 1)
        is_shared = bool(asked := _wait_asked(error)) or isinstance(error, ModelRateLimitError)
        if is_shared:
            delay = min(asked or delay, _LONGEST_PAUSE)
            await self._target.limiter.pause(self.model_name, delay)
        if attempt > self._options.retries:
            raise error
        if not is_shared or delay <= self._options.max_wait:
            self._listener.retrying(self.model_name, explain(error), delay, "")
        return 0.0 if is_shared else delay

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
        # These two functions, unlike a model's own methods, enforce `request_timeout`.
        how: dict[str, Any] = {"model_settings": settings, "model_request_parameters": parameters}
        reads_output = self._listener.reads_output
        if self._options.stream and (parameters.output_mode == "text" or reads_output):
            on_text = self._listener.attempt()
            async with model_request_stream(self.wrapped, messages, **how) as stream:
                async for event in stream:
                    if text := _text_of(event) or (reads_output and _arguments_of(event)):
                        on_text(text)
                response = stream.get()
        else:
            response = await model_request(self.wrapped, messages, **how)
        if response.state == "incomplete":
            raise ModelConnectionError(self.model_name, "The stream ended before the answer did.")
        if response.finish_reason == "error":
            raise ModelServerError(self.model_name, "The provider failed during the answer.")
        return response


def _arguments_of(event: object) -> str:
    match event:
        case PartStartEvent(part=ToolCallPart(args=str(text))):
            return text
        case PartDeltaEvent(delta=ToolCallPartDelta(args_delta=str(text))):
            return text
    return ""


def _text_of(event: object) -> str:
    match event:
        case PartStartEvent(part=TextPart(content=text)):
            return text
        case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
            return text
    return ""
