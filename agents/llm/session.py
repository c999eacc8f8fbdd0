"""The model as one question sees it: fitted, checkpointed, and within its budget."""

import asyncio
import json
import math
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from typing import cast

import msgspec
from msgspec import Raw
from pydantic_ai import exceptions
from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings, merge_model_settings
from pydantic_ai.usage import RequestUsage

from covey.agents import metrics
from covey.agents.chat.emitter import EventEmitter, fleet_here, once, stats_here
from covey.agents.chat.protocol import Ask, ModelUsed, TextWritten, Usage, combined
from covey.agents.errors import ModelFailed, ModelRefused, Stopped
from covey.agents.llm.endpoints import Targets
from covey.agents.llm.fitting import fitted, size_of, tokens_in
from covey.agents.llm.options import ModelOptions
from covey.agents.llm.sending import FILTERED, Sender
from covey.agents.secrets import explain, hide
from covey.protocol.marks import well_formed
from covey.runtime import Agent, Context, Fleet
from covey.workflows import get_runtime

# The first budget is for a model whose window is unknown. The second caps the cost of any model.
_USUAL_CONTEXT, _MOST_CONTEXT = 32_000, 100_000
_CLIENTS_KEPT = 16

_REMEDIES = {
    exceptions.ModelAuthenticationError: "Check the key that `api_key_env` names.",
    exceptions.ModelContextWindowExceededError: "Lower `context_tokens`, or ask with less text.",
    exceptions.ModelRateLimitError: "State the provider's `limits`, or add `fallbacks`.",
    exceptions.ModelNotFoundError: "Check `model` and `base_url`.",
    exceptions.ModelTimeoutError: "Raise `timeout` under `settings`.",
    exceptions.ModelRequestTimeout: "Raise that time-out under `settings`.",
    exceptions.ModelConnectionError: "Check `base_url`. If it cannot stream, set `stream = false`.",
}


class Models:
    """A role's access to its models. Clients belong to an event loop, and limiters to a fleet."""

    def __init__(self, options: ModelOptions) -> None:
        self.options = options
        self._targets = lru_cache(_CLIENTS_KEPT)(lambda fleet, loop: Targets(options, fleet))

    def targets(self, fleet: Fleet | None) -> Targets:
        return self._targets(fleet, asyncio.get_running_loop())

    def serve(self, agent: Agent) -> None:
        """Connect when the agent starts, so that a missing key or a wrong name fails early."""

        @agent.on_start
        async def connect(ctx: Context) -> None:
            self.targets(ctx.fleet)

        @agent.on_stop
        async def disconnect(ctx: Context) -> None:
            await self.targets(ctx.fleet).close()


class Session(WrapperModel):
    """The model for one question, used inside a node. `usage` is the cost so far, by agent.

    With `stores`, each response is checkpointed. A node that ends with the model's answer does not
    need that, since the node's own checkpoint holds the answer.
    """

    def __init__(
        self,
        models: Models,
        ask: Ask,
        emitter: EventEmitter,
        usage: dict[str, Usage],
        stores: bool = True,
    ) -> None:
        options = models.options
        targets = models.targets(fleet_here()).for_question(ask.model)
        first, *others = (Sender(target, options, self._listen) for target in targets)
        super().__init__(FallbackModel(first, *others) if others else first)
        self.emitter, self.usage, self._stores = emitter, usage, stores
        self.context_tokens = options.context_tokens or min(_room_in(t.model) for t in targets)
        self._overrides = cast(ModelSettings, msgspec.to_builtins(ask.settings))
        self._budget = min(options.token_budget or math.inf, ask.token_budget or math.inf)
        self._message, self._attempts = "", 0

    def tokens_left(self) -> int | None:
        """Raises Stopped if there are none."""
        spent = sum(usage.tokens for usage in self.usage.values())
        if spent >= self._budget:
            raise Stopped(f"The token budget of {self._budget:,} is spent: {spent:,} were used.")
        return None if self._budget == math.inf else int(self._budget - spent)

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        self.tokens_left()
        self._message, self._attempts = get_runtime().key_for("message")[:16], 0
        settings = merge_model_settings(model_settings, self._overrides)
        send = partial(self._send, messages, settings, model_request_parameters)
        answer = await (_stored(send) if self._stores else send())
        self.usage = combined(self.usage, {self.emitter.agent: _usage_of(answer)})
        return answer

    async def _send(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> ModelResponse:
        overhead = _overhead(parameters)
        messages = fitted(messages, self.context_tokens - overhead)
        try:
            response = well_formed(await self.wrapped.request(messages, settings, parameters))
        except exceptions.FallbackExceptionGroup as group:
            raise ModelFailed("\n".join(map(_describe_failure, group.exceptions))) from None
        except exceptions.ModelAPIError as error:
            raise ModelFailed(_describe_failure(error)) from None
        # The response is stored, and an address or another model's error may hold a secret.
        response.failed_attempts = None
        if response.provider_url and hide(response.provider_url) != response.provider_url:
            response.provider_url = None
        if not response.usage.total_tokens:  # Budgets need an estimate if none is reported.
            sent, received = size_of(messages) + overhead, size_of([response])
            response.usage = RequestUsage(input_tokens=sent, output_tokens=received)
        name, usage = response.model_name or self.model_name, _usage_of(response)
        stats_here().add(metrics.TOKENS, name, "input", by=usage.input_tokens)
        stats_here().add(metrics.TOKENS, name, "output", by=usage.output_tokens)
        self.emitter.emit(ModelUsed, self._message, name, usage)
        if response.finish_reason == "content_filter":
            why = (response.provider_details or {}).get("refusal") or FILTERED
            raise ModelRefused(f"{name} refused to answer. {why} Reword the request.")
        return response

    def _listen(self) -> Callable[[str], None]:
        retries, written = self._attempts, 0
        self._attempts += 1

        def on_text(text: str) -> None:
            nonlocal written
            self.emitter.emit(TextWritten, self._message, written, text, retries=retries)
            written += len(text)

        return on_text


async def _stored(send: Callable[[], Awaitable[ModelResponse]]) -> ModelResponse:
    fresh = None

    async def sent() -> Raw:
        nonlocal fresh
        fresh = await send()
        return Raw(ModelMessagesTypeAdapter.dump_json([fresh], exclude_none=True))

    stored = await once("model", Raw, sent)
    return fresh or cast(ModelResponse, ModelMessagesTypeAdapter.validate_json(bytes(stored))[0])


def _room_in(model: Model) -> int:
    """A quarter of the window is left for the answer, and for the error of the estimate."""
    window = model.context_window
    return min(window * 3 // 4, _MOST_CONTEXT) if window else _USUAL_CONTEXT


def _usage_of(response: ModelResponse) -> Usage:
    return Usage(1, response.usage.input_tokens, response.usage.output_tokens)


def _overhead(parameters: ModelRequestParameters) -> int:
    instructions = [part.content for part in parameters.instruction_parts or ()]
    tools = [
        f"{tool.name}{tool.description}{json.dumps(tool.parameters_json_schema)}"
        for tool in (*parameters.function_tools, *parameters.output_tools)
    ]
    return sum(map(tokens_in, instructions + tools))


def _describe_failure(error: BaseException) -> str:
    remedies = (remedy for kind, remedy in _REMEDIES.items() if isinstance(error, kind))
    model = getattr(error, "model_name", "The model")
    return f"{model} failed. {explain(error)} {next(remedies, '')}".rstrip()
