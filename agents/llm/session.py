"""The model as one question sees it: fitted, checkpointed, and within its budget."""

import asyncio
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

from covey.agents import metrics
from covey.agents.chat.emitter import EventEmitter, fleet_here, once, stats_here
from covey.agents.chat.protocol import Ask, ModelUsed, Usage, combined
from covey.agents.errors import ModelFailed, ModelRefused, Stopped
from covey.agents.llm.endpoints import Targets, late_imports
from covey.agents.llm.files import Files
from covey.agents.llm.history import PromptHistory
from covey.agents.llm.options import ModelOptions
from covey.agents.llm.sending import FILTERED, Sender, overhead_of
from covey.agents.llm.writing import MessageWriter
from covey.agents.secrets import explain, hide
from covey.protocol import ConfigError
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
        agent.late_imports += late_imports(self.options)

        @agent.on_start
        async def connect(ctx: Context) -> None:
            self.targets(ctx.fleet)

        @agent.on_stop
        async def disconnect(ctx: Context) -> None:
            await self.targets(ctx.fleet).close()


class Session(WrapperModel):
    """The model for one question, used inside a node. `usage` is the cost so far, by agent.

    With a `history`, requests go on from it, and each response is checkpointed. Without one, each
    request stands alone, and the node's own checkpoint holds what came of it.
    """

    def __init__(
        self,
        models: Models,
        ask: Ask,
        emitter: EventEmitter,
        usage: dict[str, Usage],
        history: PromptHistory | None = None,
    ) -> None:
        options = models.options
        targets = models.targets(fleet_here()).for_question(ask.model)
        self.writer = MessageWriter(emitter, goes_on=bool(history and ask.thread))
        fallbacks = [*(target.model.model_name for target in targets[1:]), ""]
        first, *others = (
            Sender(target, options, self.writer, fallback)
            for target, fallback in zip(targets, fallbacks, strict=True)
        )
        super().__init__(FallbackModel(first, *others) if others else first)
        self.emitter, self.usage, self._history = emitter, usage, history
        self.files = Files(ask.attachments)
        self.context_tokens = options.context_tokens or min(_room_in(t.model) for t in targets)
        self._room = self.context_tokens
        self._binds = any(t.model.profile.get("anthropic_binds_thinking_blocks") for t in targets)
        self._overrides = cast(ModelSettings, msgspec.to_builtins(ask.settings))
        self._tokens = min(options.token_budget or math.inf, ask.token_budget or math.inf)
        self._dollars = min(options.cost_budget or math.inf, ask.cost_budget or math.inf)
        for target in targets if self._dollars < math.inf else ():
            if not target.is_priced:
                raise ConfigError(
                    f"The price of {target.model.model_name} is unknown, so `cost_budget` cannot "
                    "be kept. Give it a `price`, such as { input = 0.5, output = 2 }."
                )

    def tokens_left(self) -> int | None:
        """Raises Stopped if there are none."""
        spent = sum(usage.tokens for usage in self.usage.values())
        if spent >= self._tokens:
            raise Stopped(f"The token budget of {self._tokens:,} is spent: {spent:,} were used.")
        return None if self._tokens == math.inf else int(self._tokens - spent)

    def dollars_left(self) -> float | None:
        """Raises Stopped if there are none."""
        spent = sum(usage.cost or 0.0 for usage in self.usage.values())
        if spent >= self._dollars:
            raise Stopped(f"The cost budget of ${self._dollars:g} is spent: ${spent:g} was used.")
        return None if self._dollars == math.inf else self._dollars - spent

    def finish(self, messages: list[ModelMessage], stopped: str) -> None:
        """Add the question's last `messages` to the history."""
        assert self._history
        own = self._history.close(messages, stopped)
        self._history.add(own, self._room, binds_thinking=self._binds)

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        self.tokens_left()
        self.dollars_left()
        self.writer.begin(get_runtime().key_for("message")[:16])
        self.writer.goes_on |= bool(model_request_parameters.function_tools)
        if self._history:
            self._room = self.context_tokens - overhead_of(model_request_parameters)
            self._history.add(messages, self._room, binds_thinking=self._binds)
        settings = merge_model_settings(model_settings, self._overrides)
        send = partial(self._send, messages, settings, model_request_parameters)
        answer = await (_stored(send) if self._history else send())
        self.usage = combined(self.usage, {self.emitter.agent: _usage_of(answer)})
        return answer

    async def _send(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> ModelResponse:
        if self._history:
            messages = await self._history.prompt(self.files)
        else:
            messages = [await self.files.fill(message) for message in messages]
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
        name, usage = response.model_name or self.model_name, _usage_of(response)
        stats_here().add(metrics.TOKENS, name, "input", by=usage.input_tokens)
        stats_here().add(metrics.TOKENS, name, "output", by=usage.output_tokens)
        if usage.cost is not None:
            stats_here().add(metrics.COST, name, by=usage.cost)
        self.emitter.emit(ModelUsed, self.writer.id, name, usage)
        if response.finish_reason == "content_filter":
            why = (response.provider_details or {}).get("refusal") or FILTERED
            raise ModelRefused(f"{name} refused to answer. {why} Reword the request.")
        return response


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
    used = response.usage
    cost = None if used.cost is None else float(used.cost)
    return Usage(1, used.input_tokens, used.output_tokens, cost)


def _describe_failure(error: BaseException) -> str:
    remedies = (remedy for kind, remedy in _REMEDIES.items() if isinstance(error, kind))
    model = getattr(error, "model_name", "The model")
    return f"{model} failed. {explain(error)} {next(remedies, '')}".rstrip()
