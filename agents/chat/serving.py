"""A state graph as a role that can be asked."""

import contextlib
import operator
from collections.abc import AsyncIterator
from typing import Annotated, TypedDict

import msgspec

from covey.agents.chat.client import as_ask, asking, failure, follow
from covey.agents.chat.protocol import Ask, ChatEvent, Replied, Reply, Turn
from covey.agents.secrets import hide_in_logs
from covey.protocol import ConfigError
from covey.runtime import Agent, Context, Fleet
from covey.workflows import CompiledStateGraph, RunFailed, RunRequest
from covey.workflows.control import INTERRUPT
from covey.workflows.fleet.serving import work_id


def _add_or_clear(questions: list[str], more: list[str]) -> list[str]:
    return questions + more if more else []


Unanswered = Annotated[list[str], _add_or_clear]


class ChatState(TypedDict, total=False):
    """The graph is given `ask`, and ends by adding a turn and clearing `unanswered`."""

    ask: Ask | None
    unanswered: Unanswered  # the text of `ask` is the last
    turns: Annotated[list[Turn], operator.add]


class Conversing(Agent):
    """It has the handlers of the `served` graph, and `ask` and `chat`."""

    def __init__(self, role: str, served: Agent, description: str) -> None:
        vars(self).update(vars(served))
        self.name = role
        start = self.handlers["start"].function

        @self.on_start
        async def introduce(ctx: Context) -> None:
            self.name = ctx.member.role  # a fleet file names the role
            hide_in_logs()

        @self.passive
        async def chat(question: Ask | str, ctx: Context) -> AsyncIterator[ChatEvent]:
            """Yield tokens, tool calls and blocks as they come, and last the reply."""
            async with asking(ctx.fleet, as_ask(question), work_id(ctx)) as fields:
                run = await start(RunRequest(**msgspec.to_builtins(fields)), ctx)
            async with contextlib.aclosing(follow(ctx.fleet, self.name, run)) as events:
                async for event in events:
                    yield event

        async def ask(question: Ask | str, ctx: Context) -> Reply:
            return await self._reply_to(as_ask(question), ctx)

        ask.__doc__ = description
        self.passive(ask)

    async def _reply_to(self, ask: Ask, ctx: Context) -> Reply:
        events = self.handlers["chat"].function(ask, ctx)
        replies = [event.reply async for event in events if isinstance(event, Replied)]
        return replies[0]


class ChatRole(Conversing):
    """One of covey's own graphs, whose state is a `ChatState`, as a role that can be asked."""

    def __init__(self, role: str, graph: CompiledStateGraph, description: str) -> None:
        super().__init__(role, graph.as_agent(role), description)
        self.graph = graph

    async def _reply_to(self, ask: Ask, ctx: Context) -> Reply:
        """This replica usually runs the question too, and then reads nothing back from the log."""
        if not ask.text:  # There may be nothing to resume, and so no new turn.
            return await super()._reply_to(ask, ctx)
        async with asking(ctx.fleet, ask, work_id(ctx)) as fields:
            request = RunRequest(**msgspec.to_builtins(fields))
            try:
                result = await self.handlers["invoke"].function(request, ctx)
            except RunFailed as error:
                raise failure(error.type_name, error.message) from None
        if result.status == "paused":
            return Reply(status="paused", pauses=result.interrupts, thread=result.thread_id)
        return msgspec.convert(result.values["turns"][-1], Turn).reply

    async def ask(self, question: Ask | str, *, fleet: Fleet | None = None) -> Reply:
        """Answer in this process. Inside a node, the work is checkpointed with that node's.

        Args:
            question: What to answer.
            fleet: The fleet to use for tools that are roles, and for shared rate limits.

        Raises:
            ConfigError: The question names a thread, which only a served role can keep.
            ModelFailed: No model answered, or the model refused.
        """
        if (ask := as_ask(question)).thread:
            raise ConfigError(f'Threads are kept by a fleet. Use fleet.call("{self.name}", "ask").')
        state = await self.graph.ainvoke({"ask": ask}, {"fleet": fleet} if fleet else None)
        if INTERRUPT in state:
            return Reply(status="paused", pauses=list(state[INTERRUPT]))
        return msgspec.convert(state["turns"][-1], Turn).reply
