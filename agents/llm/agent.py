"""A role that is backed by a model."""

import operator
from collections.abc import Callable
from typing import Annotated, Any, TypedDict, TypeVar, overload

import pydantic_ai
from msgspec.structs import replace
from pydantic_ai import StructuredDict, UsageLimits, capture_run_messages
from pydantic_ai.exceptions import UnexpectedModelBehavior, UsageLimitExceeded, UserError
from pydantic_ai.messages import UserContent

from covey.agents.chat.attachments import without_data
from covey.agents.chat.client import CONSULT
from covey.agents.chat.delegation import delegate
from covey.agents.chat.emitter import EventEmitter, event_id, thread_here
from covey.agents.chat.protocol import Ask, Reply, Turn
from covey.agents.chat.serving import ChatRole, Unanswered
from covey.agents.chat.unfinished import unfinished_turns
from covey.agents.errors import ModelFailed, Stopped
from covey.agents.llm.calling import ToolRunner
from covey.agents.llm.files import with_references
from covey.agents.llm.fitting import SHORTEST_CUT, newest, shortened, tokens_in
from covey.agents.llm.history import PromptHistory, Stored
from covey.agents.llm.options import AgentOptions, read_options
from covey.agents.llm.routing import recalled
from covey.agents.llm.session import Models, Session
from covey.agents.llm.toolbox import Toolbox
from covey.agents.secrets import explain
from covey.agents.voting import add_voting
from covey.protocol import ConfigError, CoveyError, decode, encode
from covey.protocol.marks import well_formed
from covey.runtime import Context
from covey.workflows import START, StateGraph
from covey.workflows.log.recent import RecentCache

F = TypeVar("F", bound=Callable[..., Any])

# Unanswered questions get this share of the context, since their size may be why they failed.
_UNFINISHED_SHARE = 0.25
# The model gets this many chances to correct a tool's arguments or a structured answer.
_CORRECTIONS = 2


class _State(TypedDict, total=False):
    """A `ChatState` whose turns stay plain, since each run loads them and none reads them."""

    ask: Ask | None
    unanswered: Unanswered
    turns: Annotated[list[Any], operator.add]
    history: Stored


class ModelAgent(ChatRole):
    """A role that answers with a model, calls tools and votes.

    Args:
        role: The role's name.
        **options: `model`, `instructions`, `tools` and the other fields of `AgentOptions`.

    Raises:
        ConfigError: An option is unknown or not valid, or a tool cannot be loaded.
    """

    def __init__(self, role: str, **options: Any) -> None:
        self.options = read_options(options, AgentOptions)
        self._models, self._toolbox = Models(self.options), Toolbox(self.options)
        self._histories = RecentCache[PromptHistory]()  # by thread, so that each is parsed once
        self._tool_loop = pydantic_ai.Agent(
            instructions=self.options.instructions or None, name=role, retries=_CORRECTIONS
        )
        builder = StateGraph(_State).add_node("answer", self._answer).add_edge(START, "answer")
        description = self.options.description or "A model that answers in words."
        super().__init__(role, builder.compile(), description)
        self._models.serve(self)
        self.on_stop(self._toolbox.close)
        add_voting(self)

        @self.handler(name=CONSULT)
        async def consult(question: Ask, ctx: Context) -> Reply:
            """Answer with no tools, and store nothing of the question or the answer."""
            return await self.ask(replace(question, tools=False), fleet=ctx.fleet)

    @overload
    def tool(self, function: F, /, *, approval: bool = ..., at_most_once: bool = ...) -> F: ...

    @overload
    def tool(self, /, *, approval: bool = ..., at_most_once: bool = ...) -> Callable[[F], F]: ...

    def tool(
        self, function: F | None = None, /, *, approval: bool = False, at_most_once: bool = False
    ) -> F | Callable[[F], F]:
        """Give the model a function as a tool. Use it as a decorator.

        Args:
            function: The model reads its name, its annotations and its docstring.
            approval: Whether the run pauses for a person before each call.
            at_most_once: Whether a call that a failover cut short must not be repeated. Otherwise
                it is made again, with the same `idempotency_key()`.

        Raises:
            ConfigError: The function cannot be a tool.
        """

        def register(function: F) -> F:
            self._toolbox.add(function)
            if approval:
                self._toolbox.approval.add(function.__name__)
            if at_most_once:
                self._toolbox.at_most_once.add(function.__name__)
            return function

        return register if function is None else register(function)

    async def _answer(self, state: _State) -> _State:
        """After a failover or a pause this runs again, on the responses and results it stored."""
        ask = state["ask"]
        assert ask
        stored = list(state.get("history", []))
        history = self._histories.take(ask.thread) if stored else None
        if not (history and history.stored == stored):
            history = PromptHistory(stored)
        session = Session(self._models, ask, EventEmitter(self.name, ask.chain), {}, history)
        timeout = self.options.tool_timeout

        async def pass_down(role: str, task: str) -> Reply:
            question = Ask(
                task,
                token_budget=session.tokens_left(),
                cost_budget=session.dollars_left(),
                chain=(*ask.chain, self.name),
            )
            return await delegate(role, question, call=event_id(), timeout=timeout)

        unfinished = await unfinished_turns(len(state.get("unanswered", [])) - 1)
        earlier = _retold(unfinished, int(session.context_tokens * _UNFINISHED_SHARE))
        files = await session.files.in_hand(ask, unfinished)
        prompt = with_references(well_formed("\n\n".join([*earlier, ask.text])), files)
        tools = [await self._toolbox.open(pass_down)] if ask.tools else []
        calls = [ToolRunner(toolset, self._toolbox, session, timeout) for toolset in tools]
        with capture_run_messages() as messages:
            reply = await self._run(ask, prompt, session, calls)
        blocks = [block for each in calls for shown in each.shown for block in shown]
        reply = replace(reply, blocks=blocks, usage=session.usage, thread=thread_here())
        session.finish(messages, reply.reason)
        kept = history.save()
        if ask.thread:  # Parsed messages take several times the room of their text.
            self._histories.keep(ask.thread, history, 4 * sum(map(len, kept)))
        turns = [*unfinished, Turn(ask.text, reply, without_data(ask.attachments))]
        return {
            "ask": None,
            "unanswered": [],
            "history": list(kept),
            "turns": decode(encode(turns)),
        }

    async def _run(
        self, ask: Ask, prompt: str | list[UserContent], session: Session, calls: list[ToolRunner]
    ) -> Reply:
        steps = self.options.max_steps
        try:
            kind: Any = StructuredDict(ask.output, validate=True) if ask.output else str
            result = await self._tool_loop.run(
                prompt,
                output_type=kind,
                model=session,
                toolsets=calls,
                usage_limits=UsageLimits(request_limit=steps),
            )
        except Stopped as limit:
            return Reply(status="stopped", reason=str(limit))
        except UsageLimitExceeded:
            return Reply(status="stopped", reason=f"The limit of {steps} steps was reached.")
        except UserError as error:
            raise ConfigError(explain(error)) from None
        except UnexpectedModelBehavior as error:
            # Failing the run would not help, since a resumed run replays the same response.
            reason = f"The model gave no usable answer. {explain(error)}"
            return Reply(status="stopped", reason=reason)
        except CoveyError:
            raise
        except Exception as error:  # A library's error text may hold a secret.
            raise ModelFailed(explain(error)) from None
        if ask.output:
            return Reply(encode(result.output).decode(), output=result.output)
        if result.response.finish_reason == "length":
            reason = "The answer was cut off. Raise `max_tokens` under `settings`."
            return Reply(result.output, status="stopped", reason=reason)
        return Reply(result.output)


def _retold(unfinished: list[Turn], budget: int) -> list[str]:
    """What a question did is kept whole, so that the model does not do it again."""
    share = max(budget // max(len(unfinished), 1), SHORTEST_CUT)
    told = [recalled(replace(turn, text=shortened(turn.text, share))) for turn in unfinished]
    return newest(told, tokens_in, 2 * budget) or told[-1:]


def model_role(options: dict[str, Any]) -> ModelAgent:
    """Make a `ModelAgent` from a fleet file's `options`: `run = "covey.agents:model_role"`.

    Raises:
        ConfigError: An option is unknown or not valid.
    """
    return ModelAgent("model", **options)
