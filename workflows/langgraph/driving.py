"""One attempt at one run of a hosted graph. LangGraph runs it, and the thread's log follows."""

import asyncio
import copy
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from itertools import count
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph import types
from langgraph.checkpoint.base import ChannelVersions, Checkpoint, CheckpointMetadata
from langgraph.errors import GraphDrained, is_invalid_resume
from langgraph.runtime import RunControl
from msgspec.structs import replace

from covey.agents.chat.narration import Narrator, closing_results, is_question, message_for
from covey.protocol import BusError, StorageFull, decode, key_token
from covey.protocol.tracebacks import message_of
from covey.runtime.core.durations import backoff
from covey.runtime.durable.keyed import WorkTurn
from covey.workflows.control import INTERRUPT, Command, Send
from covey.workflows.engine import inputs
from covey.workflows.errors import (
    GraphMismatch,
    HandOver,
    InvalidAnswer,
    RunCancelled,
    Superseded,
    UnknownThread,
)
from covey.workflows.faults import UserCodeGuard
from covey.workflows.fleet.accepting import RequestSettings
from covey.workflows.fleet.saver import HOSTED
from covey.workflows.langgraph.approvals import fitted
from covey.workflows.langgraph.chain import TaskWrite
from covey.workflows.langgraph.chain_log import ChainLog, Fence, NewLink
from covey.workflows.langgraph.checkpointer import Checkpointer
from covey.workflows.langgraph.mirror import AnyGraph, Mirror, mirrored_by
from covey.workflows.langgraph.plain import plain_message, to_json
from covey.workflows.log.history import frames
from covey.workflows.log.journal import Journal
from covey.workflows.log.plain import plain, stored_names
from covey.workflows.log.records import TOP, Answered, Began, Memo, Record, Replaced
from covey.workflows.remote import from_json

_MODES: list[types.StreamMode] = ["checkpoints", "updates", "messages", "custom"]
_NO_TASK = "00000000-0000-0000-0000-000000000000"  # the writer of a Command's update
# Among a thread's fields, this says that it is being talked to, and so gives chat events.
_CHATS = "__chat__"
_GUARD = UserCodeGuard("A node")


def check_due_nodes(graph: AnyGraph, journal: Journal) -> None:
    """LangGraph would skip a node that is gone, and report the run as done."""
    for name in stored_names(journal.thread.top.checkpoint.next):
        if name not in graph.nodes:
            raise GraphMismatch(journal.thread_id, f"it has no node {name!r}, which is due to run.")


class _DrainWithTurn(RunControl):
    """LangGraph asks this between steps."""

    def __init__(self, turn: WorkTurn) -> None:
        super().__init__()
        self._turn = turn

    @property
    def drain_requested(self) -> bool:
        return self._turn.stopping


class _RunsCheckpointer(Checkpointer):
    """Writes under one run's fencing token, and tells the thread's log what it has stored."""

    def __init__(self, shared: Checkpointer, journal: Journal, mirror: Mirror, token: int) -> None:
        vars(self).update(vars(shared))
        self._journal, self._mirror, self._run = journal, mirror, journal.run
        self._fence = Fence(journal.thread.salt, token)
        self._takes_over = journal.queued_run.adoptions > 0
        self._own: dict[str, ChainLog] = {}
        self.is_over = False

    async def _log(self, thread_id: str, namespace: str) -> ChainLog:
        log = await super()._log(thread_id, namespace)
        if thread_id == self._journal.thread_id and not (self.is_over or log.fence is self._fence):
            log.fence = self._fence
            # A step may have any number of subgraphs, so only the graph's own log is held.
            self._own.setdefault("", log)
            if self._takes_over:  # The earlier driver may be alive, and may be writing here.
                await log.refresh()
                await log.append([])
        return log

    async def _append(
        self,
        place: tuple[str, str],
        writes: list[TaskWrite],
        link: NewLink | None = None,
        *,
        is_input: bool = False,
    ) -> None:
        journal = self._journal
        for refusals in count(1):
            if self.is_over or not journal.is_driver:
                raise Superseded(journal.thread_id)
            if journal.queued_run.cancelled:
                raise RunCancelled(journal.thread_id)
            try:
                await super()._append(place, writes, link)
                return
            except StorageFull:  # Giving up would only make the node run again.
                await asyncio.sleep(backoff(refusals, first=0.1, longest=2.0))
            except (BusError, Superseded) as error:
                journal.broken = journal.broken or error  # The run has not failed.
                raise

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        if not config["configurable"].get("checkpoint_ns"):
            self._mirror.note_changes([*new_versions, *(checkpoint["updated_channels"] or ())])
        return await super().aput(config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        result = self._mirror.result(task_id, writes)
        await super().aput_writes(config, writes, task_id, task_path)
        if result:
            self._journal.note(result)

    async def progress(self) -> tuple[bool, bool]:
        """Whether this run made the latest checkpoint, and whether it has stored its edits."""
        log = await self._log(self._journal.thread_id, "")
        await log.refresh()
        if not (link := log.head.link):
            return False, False
        writes = log.head.writes.get(link.id, {}).values()
        edited = any(write.task == _NO_TASK and write.run == self._run for write in writes)
        return self._load(link.metadata).get("run_id") == self._run, edited


class HostedRun:
    def __init__(
        self, graph: AnyGraph, shared: Checkpointer, turn: WorkTurn, journal: Journal
    ) -> None:
        self._turn, self._journal, self._request = turn, journal, journal.queued_run.request
        self._settings: RequestSettings = decode(self._request.settings, RequestSettings)
        metadata = self._settings.config.get("metadata")
        self._mirror = Mirror(journal, graph, metadata)
        self._saver = _RunsCheckpointer(shared, journal, self._mirror, turn.token)
        self._graph = copy.copy(graph)
        self._graph.checkpointer = self._saver
        self._latest: RunnableConfig = {"configurable": {"thread_id": journal.thread_id}}
        self._narrator: Narrator | None = None
        self._interrupted = False

    async def drive(self) -> None:
        try:
            await self._drive()
        except Exception:
            # LangGraph may report a lost write as another error, or a node may have caught it.
            if self._journal.broken:
                raise self._journal.broken from None
            raise
        finally:
            self._saver.is_over = True

    async def _drive(self) -> None:
        journal, adopted = self._journal, self._journal.queued_run.begun
        given, config = from_json(decode(self._request.input), lambda plain: plain), self._config()
        channels = self._graph.channels
        if is_asked := is_question(given) and "messages" in channels and "ask" not in channels:
            message = await message_for(given, self._saver._threads.fleet, journal.thread_id)
            given = {"messages": [*await self._closing_results(), message]}
        parent = 0
        if (wanted := config["configurable"].get("checkpoint_id")) is not None:
            parent, config["configurable"]["checkpoint_id"] = await self._checkpoint(str(wanted))
        elif not inputs.is_input(given):
            check_due_nodes(self._graph, journal)
        if not adopted:
            given = await self._begin(given, is_asked)
        if _CHATS in journal.thread.fields:
            self._narrator = Narrator(journal.thread.role, journal.queued_run.adoptions + 1)
        advanced, edited = await self._saver.progress()
        if advanced:
            check_due_nodes(self._graph, journal)
            given = None
            config["configurable"].pop("checkpoint_id", None)
            if await self._stands_at_breakpoint():
                return await self._pause()
        elif adopted and isinstance(given, Command):
            given = await self._what_is_left(given, edited)
        if isinstance(given, Command) and given.resume:
            config["configurable"].pop("checkpoint_id", None)  # An answer goes to its pause.
            given = self._with_fitted_answers(given)
        if "checkpoint_id" in config["configurable"]:
            self._mirror.fork_from(parent)
        await self._stream(_as_langgraphs(given), config)
        if self._interrupted:
            return await self._pause()
        if self._narrator:
            ending = self._narrator.reply(plain(journal.thread.top.values), journal.thread_id)
            await journal.commit(*(self._mirror.emitted((), "", "custom", e) for e in ending))
        return None

    def _config(self) -> Any:
        """LangGraph's own keys are not for a caller to set."""
        config = dict(self._settings.config)
        given = config.get("configurable", {}) | {"thread_id": self._journal.thread_id}
        if "checkpoint_id" in config:
            given["checkpoint_id"] = config.pop("checkpoint_id")
        reserved = ("__", "checkpoint_ns", "checkpoint_map")
        config["configurable"] = {k: v for k, v in given.items() if not k.startswith(reserved)}
        config["metadata"] = {**(config.get("metadata") or {}), "run_id": self._journal.run}
        return config

    async def _closing_results(self) -> list[Any]:
        """Results for the tool calls that a paused, failed or cancelled run left open."""
        is_unfinished = self._journal.thread.top.checkpoint.next
        if not (is_unfinished and (saved := await self._saver.aget_tuple(self._latest))):
            return []
        stored = await self._graph.aget_state(saved.config)
        try:
            # Only the latest state has the writes of an unfinished step, and new input drops them.
            latest = await self._graph.aget_state(self._latest)
        except BusError:
            raise
        except Exception:  # A reducer refuses those writes, which is why the step failed.
            latest = stored
        return closing_results(stored.values.get("messages", ()), latest.values.get("messages", ()))

    async def _checkpoint(self, id: str) -> tuple[int, str]:
        """Given a checkpoint's id in `Runs.history` or in LangGraph, gives both."""
        thread_id, number = self._journal.thread_id, 0
        async for frame, _ in frames(self._journal.saver, thread_id):
            if id in (str(frame.checkpoint.id), mirrored_by(frame)):
                number, id = frame.checkpoint.id, mirrored_by(frame)
                break
        at: RunnableConfig = {"configurable": {"thread_id": thread_id, "checkpoint_id": id}}
        if not await self._saver.aget_tuple(at):
            raise UnknownThread(
                f"Thread {thread_id!r} has no checkpoint {id!r}. Take one from its history."
            )
        return number, id

    async def _begin(self, given: Any, is_asked: bool) -> Any:
        journal, thread = self._journal, self._journal.thread
        if thread.checkpoints and not mirrored_by(thread.top):
            raise GraphMismatch(journal.thread_id, "it was begun by one of covey's own graphs.")
        inputs.check_pause_was_seen(journal, given)
        is_input, given = inputs.is_input(given), inputs.bind_answer(given, journal)
        chats = is_asked or (not is_input and _CHATS in thread.fields)
        records: list[Record] = [Began(journal.run, [_CHATS] if chats else [])]
        if is_input and thread.is_paused:
            records.append(Replaced([pause.id for pause in thread.pauses]))
        elif not is_input:
            given = self._with_fitted_answers(given)
            answers = (given.resume or {}).items()
            records += [Answered(TOP, id, to_json(answer)) for id, answer in answers]
        if not thread.checkpoints:
            log = await self._saver._threads.log()
            await log.put(f"{key_token(journal.thread_id)}.{HOSTED}", b"")
        await journal.commit(*records)
        return given

    def _with_fitted_answers(self, command: Command[Any]) -> Command[Any]:
        top = self._journal.thread.top
        asked = top.answered | top.pauses
        answers = {
            id: fitted(id, decode(asked[id].value), answer) if id in asked else answer
            for id, answer in (command.resume or {}).items()
        }
        return replace(command, resume=answers or None)

    async def _stands_at_breakpoint(self) -> bool:
        """Going on from a checkpoint lifts its breakpoint, which this run has no right to do."""
        before, after = self._graph.interrupt_before_nodes, self._graph.interrupt_after_nodes
        if not (before or after):
            return False
        state = await self._graph.aget_state(self._latest)
        if not state.next or (state.metadata or {}).get("source") != "loop":
            return False
        ran = self._mirror.ran_before(state.config["configurable"]["checkpoint_id"])
        ran = [name for name in ran if name != "__start__"]
        return any(
            names and (stops == "*" or not set(names).isdisjoint(stops))
            for stops, names in ((before, state.next), (after, ran))
        )

    async def _what_is_left(self, command: Command[Any], edited: bool) -> Command[Any]:
        """An answer that was used must not be sent again, or it would answer the next question."""
        if edited:
            command = Command(resume=command.resume)
        if not command.resume:
            return command
        waiting = _open_questions(await self._graph.aget_state(self._latest, subgraphs=True))
        answers = {id: answer for id, answer in command.resume.items() if id in waiting}
        return replace(command, resume=answers or None)

    async def _stream(self, given: Any, config: RunnableConfig) -> None:
        chunks = self._graph.astream(
            given,
            config,
            context=self._settings.context,
            stream_mode=_MODES,
            subgraphs=True,
            durability="sync",
            control=_DrainWithTurn(self._turn),
        )
        try:
            with _GUARD:
                async with aclosing(cast(AsyncGenerator[Any, None], chunks)) as stream:
                    async for path, mode, data in stream:
                        await self._take(path, mode, data)
        except GraphDrained:
            raise HandOver from None
        except Exception as error:
            if not is_invalid_resume(error):
                raise
            await self._pause()
            ids = [pause.id for pause in self._journal.thread.pauses]
            raise InvalidAnswer(f"The answer does not fit: {message_of(error)}", ids) from None

    async def _take(self, path: tuple[str, ...], mode: str, data: Any) -> None:
        """No task starts while this awaits, so a step is in the log before the next one runs."""
        journal, mirror = self._journal, self._mirror
        if mode == "custom":
            journal.note(mirror.emitted(path, "", mode, data))
        elif mode == "messages":
            message, node = plain_message(data[0]), data[1].get("langgraph_node", "")
            place = {key: data[1].get(key) for key in ("langgraph_node", "langgraph_step")}
            journal.note(mirror.emitted(path, node, mode, (message, place)))
            self._narrate(path, node, self._narrator.heard(message) if self._narrator else ())
        elif mode == "updates":
            self._take_updates(path, data)
        elif not path:
            id = data["config"]["configurable"]["checkpoint_id"]
            tasks = [(task["id"], task["name"]) for task in data["tasks"]]
            if records := mirror.step(id, data["metadata"], data["values"], tasks):
                await journal.commit(*records)
        elif journal.on_progress:  # A subgraph has stored a step.
            await journal.on_progress()

    def _take_updates(self, path: tuple[str, ...], updates: dict[str, Any]) -> None:
        """The graph's own nodes are mirrored when their writes have been stored, and not here."""
        if "__metadata__" in updates:  # It is a stored result, which was streamed when it was new.
            return
        for node, update in updates.items():
            if node == INTERRUPT:
                self._interrupted |= not path
                continue
            if path:
                self._journal.note(self._mirror.subgraph_update(path, node, update))
            elif node not in self._graph.nodes:
                self._journal.note(Memo(TOP, f"/{node}", b"null"))
            if self._narrator and isinstance(update, dict) and "messages" in update:
                messages = decode(to_json(update["messages"]))
                self._narrate(path, node, self._narrator.wrote(messages))

    def _narrate(self, path: tuple[str, ...], node: str, events: Sequence[Any]) -> None:
        for event in events:
            self._journal.note(self._mirror.emitted(path, node, "custom", event))

    async def _pause(self) -> None:
        state = await self._graph.aget_state(self._latest)
        await self._journal.drain()
        if state.next and (records := self._mirror.pause(state)):
            await self._journal.commit(*records)


def _open_questions(state: types.StateSnapshot) -> set[str]:
    """A subgraph stores its question before its parent does, so it has the last word."""
    found: set[str] = set()
    for task in state.tasks:
        if isinstance(task.state, types.StateSnapshot):
            found |= _open_questions(task.state)
        else:
            found.update(question.id for question in task.interrupts)
    return found


def _as_langgraphs(given: Any) -> Any:
    if not isinstance(given, Command):
        return given
    if given.update is None and given.resume is None and not given.goto:
        return None
    targets = [given.goto] if isinstance(given.goto, str | Send) else given.goto
    goto = [to if isinstance(to, str) else types.Send(to.node, to.arg) for to in targets]
    return types.Command(update=given.update, resume=given.resume, goto=goto)
