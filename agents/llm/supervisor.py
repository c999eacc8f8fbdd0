"""A model that hands work to other roles, one at a time, until a request is met."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from covey.agents import metrics
from covey.agents.chat.attachments import Attachment, without_data
from covey.agents.chat.client import ASK
from covey.agents.chat.delegation import delegate
from covey.agents.chat.emitter import EventEmitter, event_id, is_run_over, stats_here, thread_here
from covey.agents.chat.protocol import (
    Ask,
    HandedOff,
    Reply,
    Report,
    Reported,
    Turn,
    Usage,
    combined,
)
from covey.agents.chat.serving import ChatRole, ChatState
from covey.agents.chat.unfinished import unfinished_turns
from covey.agents.errors import Stopped
from covey.agents.llm.options import SupervisorOptions, read_options
from covey.agents.llm.routing import FINISH, Route, briefing, choose
from covey.agents.llm.session import Models, Session
from covey.agents.secrets import explain
from covey.consensus.ballots import loosely
from covey.protocol import CallTimeout, ConfigError, CoveyError, check_name, suggest
from covey.runtime import Fleet
from covey.runtime.core.bridge import on
from covey.runtime.membership.demand import sleeping_roles
from covey.workflows import END, START, Command, StateGraph, get_runtime

# The briefing gets this share of the context. The rest is for instructions and the worker list.
_BRIEFING_SHARE = 0.8


class Assignments(Struct, frozen=True):
    """The request in hand, and the task that is about to be given."""

    ask: Ask
    unfinished: list[Turn] = []  # These are added to the thread with this request.
    reports: list[Report] = []
    usage: dict[str, Usage] = {}
    task: str = ""
    token_budget: int | None = None
    handoff: str = ""  # the id of the event that announced `task`
    cost_budget: float | None = None


class _SupervisorState(ChatState, total=False):
    work: Assignments | None


class Supervisor(ChatRole):
    """A role whose model hands work to other roles, one at a time, until a request is met.

    Args:
        role: The role's name.
        **options: `model`, `workers` and the other fields of `SupervisorOptions`. `workers` lists
            roles, or maps each role to what it does.

    Raises:
        ConfigError: An option is unknown or not valid, or a worker is named "finish".
    """

    def __init__(self, role: str, **options: Any) -> None:
        self.options = read_options(options, SupervisorOptions)
        self._models, workers = Models(self.options), self.options.workers
        self._about = dict(workers) if isinstance(workers, dict) else dict.fromkeys(workers, "")
        for name in set(self.options.approval) - set(workers):
            raise ConfigError(f"{name!r} is marked, but is no worker. {suggest(name, workers)}")
        node = "supervisor"
        while node in workers:
            node += "_"
        builder = StateGraph(_SupervisorState).add_node(
            node, self._decide, destinations=(*workers, END)
        )
        for worker in self._about:
            if check_name(worker, "role").lower() == FINISH:
                raise ConfigError(f'A worker cannot be named "{FINISH}". Rename the role.')
            builder.add_node(worker, self._hand_to(worker)).add_edge(worker, node)
        description = self.options.description or f"Leads {', '.join(workers)}."
        super().__init__(role, builder.add_edge(START, node).compile(), description)
        self._models.serve(self)

    def _session(self, work: Assignments) -> Session:
        emitter = EventEmitter(self.name, work.ask.chain)
        return Session(self._models, work.ask, emitter, work.usage)

    @staticmethod
    def _briefing(state: _SupervisorState, work: Assignments, session: Session) -> str:
        room = int(session.context_tokens * _BRIEFING_SHARE)
        turns = [*state.get("turns", []), *work.unfinished]
        return briefing(turns, work.ask.text, work.reports, room)

    @staticmethod
    async def _files(work: Assignments, session: Session) -> list[Attachment]:
        return await session.files.in_hand(work.ask, work.unfinished)

    async def _decide(self, state: _SupervisorState) -> Command[str]:
        work = state.get("work")
        if ask := state.get("ask"):
            work = Assignments(ask, await unfinished_turns(len(state.get("unanswered", [])) - 1))
        assert work
        if work.ask.output:
            raise ConfigError("A supervisor answers in words. Ask a model agent for an `output`.")
        session = self._session(work)
        try:
            route = await self._route(work, session, self._briefing(state, work, session))
            if route.next != FINISH:
                left, dollars = session.tokens_left(), session.dollars_left()
                session.emitter.emit(HandedOff, event_id(), route.next, route.message)
                stats_here().add(metrics.HANDOFFS, route.next)
                work = replace(
                    work,
                    usage=session.usage,
                    task=route.message,
                    token_budget=left,
                    cost_budget=dollars,
                    handoff=event_id(),
                )
                return Command(update={"ask": None, "work": work}, goto=route.next)
            reply = Reply(route.message or "".join(r.text for r in work.reports[-1:]))
            session.writer.show(reply.text)
        except Stopped as limit:
            partial = "\n\n".join(report.text for report in work.reports if report.text)
            reply = Reply(partial, status="stopped", reason=str(limit))
        blocks = [block for report in work.reports for block in report.blocks]
        reply = replace(
            reply, blocks=blocks, reports=work.reports, usage=session.usage, thread=thread_here()
        )
        turns = [*work.unfinished, Turn(work.ask.text, reply, without_data(work.ask.attachments))]
        return Command(update={"ask": None, "unanswered": [], "work": None, "turns": turns})

    async def _route(self, work: Assignments, session: Session, context: str) -> Route:
        options, fleet = self.options, get_runtime().fleet
        # Work that went back to this role, or to one that is waiting for it, would go in circles.
        workers = [name for name in self._about if name not in (*work.ask.chain, self.name)]
        if not workers:
            raise Stopped(
                f"{self.name} cannot give work to itself, or to a role that asked it. "
                "Add another role to its `workers`."
            )
        roster = await on(fleet.loop, self._roster(fleet, workers))
        if not (roster or work.reports):
            raise Stopped(f"No worker is running. Start one of: {', '.join(workers)}.")
        files = await self._files(work, session)
        route = await choose(
            session, options.instructions, roster, context, files, options.routing_retries
        )
        if route.next == FINISH:
            return route
        worker, task = route.next, route.message or work.ask.text
        if any(r.worker == worker and loosely(r.task) == loosely(task) for r in work.reports):
            raise Stopped(f"{worker} was about to be given the same task again: {task}")
        if len(work.reports) >= options.max_steps:
            raise Stopped(f"The limit of {options.max_steps} steps was reached.")
        return Route(worker, task)

    async def _roster(self, fleet: Fleet, workers: list[str]) -> dict[str, str]:
        """Each worker that has a replica alive or is asleep, and what it does."""
        roster, asleep = {}, await sleeping_roles(fleet.command, fleet.view)
        for worker in workers:
            members = [m for m in fleet.view.roles.get(worker, ()) if m.alive or worker in asleep]
            if any(member.offers(ASK) or member.state == "starting" for member in members):
                with contextlib.suppress(CallTimeout):
                    roster[worker] = self._about[worker] or await self._describe(fleet, worker)
        return roster

    async def _describe(self, fleet: Fleet, worker: str) -> str:
        signature = (await fleet.describe(worker)).get(ASK)
        self._about[worker] = (signature and signature.doc) or worker
        return self._about[worker]

    def _hand_to(self, worker: str) -> Callable[[_SupervisorState], Awaitable[_SupervisorState]]:
        async def hand_off(state: _SupervisorState) -> _SupervisorState:
            work = state["work"]
            assert work
            session = self._session(work)
            reply = await self._delegate(
                worker, work, session, self._briefing(state, work, session)
            )
            report = Report(worker, work.task, reply.text, reply.blocks, reply.reason)
            session.emitter.emit(Reported, work.handoff, replace(report, blocks=[]))
            usage = combined(work.usage, reply.usage)
            return {"work": Assignments(work.ask, work.unfinished, [*work.reports, report], usage)}

        return hand_off

    async def _delegate(
        self, worker: str, work: Assignments, session: Session, context: str
    ) -> Reply:
        """A worker's failure is a report like any other, so the model can go another way."""
        emitter = session.emitter
        if worker in self.options.approval:
            answer = emitter.seek_approval(
                worker, {"task": work.task}, self.options.approval_timeout
            )
            if answer is None:
                return Reply(reason="Nobody approved this task in time, so it was not done.")
            if not answer.approved:
                return Reply(reason=f"A person refused this task. {answer.note}".rstrip())
        text, chain = f"{context}\n\nYour task: {work.task}", (*emitter.chain, emitter.agent)
        try:
            brief = Ask(
                text,
                token_budget=work.token_budget,
                cost_budget=work.cost_budget,
                chain=chain,
                attachments=await self._files(work, session),
            )
            return await delegate(
                worker, brief, call=work.handoff, timeout=self.options.worker_timeout
            )
        except CoveyError as error:
            if is_run_over():
                raise
            return Reply(reason=explain(error))


def supervisor_role(options: dict[str, Any]) -> Supervisor:
    """Make a `Supervisor` from a fleet file's `options`: `run = "covey.agents:supervisor_role"`.

    Raises:
        ConfigError: An option is unknown or not valid.
    """
    return Supervisor("supervisor", **options)
