"""What a LangGraph run does, as the records of a covey thread. No I/O.

LangGraph resumes from its own checkpoints. These records are what everything else reads: `Runs`,
events, listings and the console.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from time import perf_counter
from typing import Any

from langgraph.channels import UntrackedValue
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from covey.protocol.splice import Splice, splice
from covey.workflows.graph.schema import ROOT
from covey.workflows.langgraph.plain import to_json
from covey.workflows.log.journal import Journal
from covey.workflows.log.plain import stored_names
from covey.workflows.log.records import TOP, Emitted, Paused, Record, ResultRecord, StepRecord
from covey.workflows.log.thread import Frame

AnyGraph = Pregel[Any, Any, Any, Any]

# A step's `waiting` names the checkpoint of LangGraph's that it mirrors, under this key.
_MIRRORS = "langgraph"
_NOT_RESULTS = frozenset(["__error__", "__interrupt__", "__resume__", "__error_source_node__"])


def mirrored_by(frame: Frame) -> str:
    return "".join(frame.checkpoint.waiting.get(_MIRRORS, ()))


def _untracked_in(graph: object) -> set[str]:
    """The channels that a graph asks never to be stored. A remote subgraph shows none."""
    channels = graph.channels if isinstance(graph, Pregel) else {}
    return {name for name, channel in channels.items() if isinstance(channel, UntrackedValue)}


def _without(names: Collection[str], update: Any) -> Any:
    if names and isinstance(update, list):
        return [_without(names, each) for each in update]
    if names and isinstance(update, dict):
        return {key: value for key, value in update.items() if key not in names}
    return update


class Mirror:
    def __init__(self, journal: Journal, graph: AnyGraph, metadata: Any) -> None:
        self._metadata = to_json(metadata) if metadata else b""
        self._journal, self._graph, self._untracked = journal, graph, _untracked_in(graph)
        # The channels that make up the state, or the one that is the whole of it.
        shown = graph.stream_channels_asis
        self._channels = shown if isinstance(shown, str) else set(shown) - self._untracked
        self._attempt = journal.queued_run.adoptions + 1
        self._tasks: dict[str, tuple[int, str]] = {}
        self._began = perf_counter()
        self._changed: set[str] | None = None  # None stands for every channel.
        self._parent = 0  # of the next step. Zero stands for the step before it.

    @property
    def _top(self) -> Frame:
        return self._journal.thread.top

    def fork_from(self, checkpoint: int) -> None:
        self._parent = checkpoint

    def note_changes(self, channels: Iterable[str]) -> None:
        if self._changed is not None:
            self._changed.update(channels)

    def _changes(self, values: Any) -> dict[str, Splice]:
        stored, changed, self._changed = self._top.values, self._changed, set()
        if isinstance(self._channels, str):
            values, changed = {ROOT: values}, None
        values = _without(self._untracked, values)
        changes = {key: Splice(b"") for key in stored if key not in values}
        for key, value in values.items():
            may_differ = changed is None or key in changed or key not in stored
            old: bytes | bytearray | None = stored.get(key)
            if may_differ and (data := to_json(value)) != old:
                changes[key] = splice(old, data)
        return changes

    def ran_before(self, id: str) -> list[str]:
        """The nodes whose step led to the checkpoint `id`, which is the latest."""
        checkpoint = self._top.checkpoint
        if mirrored_by(self._top) == id:
            return checkpoint.nodes
        return list(dict.fromkeys(stored_names(checkpoint.next)))

    def step(
        self,
        id: str,
        metadata: Mapping[str, Any],
        values: Any,
        tasks: Sequence[tuple[str, str]],
        *,
        held: bool = False,
    ) -> list[Record]:
        """The record of a checkpoint, unless the thread has it. `tasks` are ids and names."""
        self._tasks = {task: (index, name) for index, (task, name) in enumerate(tasks)}
        began, self._began = self._began, perf_counter()
        changes, amends = self._changes(values), mirrored_by(self._top) == id
        parent, self._parent = self._parent, 0
        if amends and not changes and not held:
            return []
        source = metadata.get("source", "loop")
        return [
            StepRecord(
                TOP,
                "update" if amends and changes else source,
                metadata.get("step", -1),
                changes,
                [name for _, name in tasks],
                {_MIRRORS: [id]},
                self.ran_before(id) if source == "loop" else [],
                self._began - began,
                held,
                amends,
                parent,
                metadata=self._metadata,
            )
        ]

    def result(self, task: str, writes: Sequence[tuple[str, Any]]) -> ResultRecord | None:
        """The record of a task whose writes have been stored, if they say that it finished."""
        written = {channel for channel, _ in writes}
        if task not in self._tasks or written <= _NOT_RESULTS or "__error__" in written:
            return None
        (index, name), updates = self._tasks[task], list[dict[str, bytes | Splice]]()
        if index in self._top.results or name == "__start__":
            return None
        is_root = isinstance(self._channels, str)
        for channel, value in writes:
            if channel == self._channels if is_root else channel in self._channels:
                key = ROOT if is_root else channel
                if not updates or key in updates[-1]:
                    updates.append({})
                updates[-1][key] = to_json(value)
        return ResultRecord(TOP, index, name, updates, [], perf_counter() - self._began, False)

    def emitted(self, path: Sequence[str], node: str, mode: str, data: Any) -> Emitted:
        return Emitted("|".join([TOP, *path]), node, self._attempt, mode, to_json(data))

    def subgraph_update(self, path: Sequence[str], node: str, update: Any) -> Emitted:
        return self.emitted(path, node, "updates", _without(self._untracked_below, update))

    @cached_property
    def _untracked_below(self) -> set[str]:
        subgraphs = self._graph.get_subgraphs(recurse=True)
        return self._untracked.union(*(_untracked_in(graph) for _, graph in subgraphs))

    def pause(self, state: StateSnapshot) -> list[Record]:
        """The records that leave the thread with the questions of `state`, or at its breakpoint."""
        self._changed = None
        asks = any(task.interrupts and task.name in state.next for task in state.tasks)
        id, tasks = state.config["configurable"]["checkpoint_id"], state.tasks
        places = [(task.id, task.name) for task in tasks]
        records = self.step(id, state.metadata or {}, state.values, places, held=not asks)
        # A question keeps its id when an edit of the state changes its words.
        known = {(pause.id, pause.value) for pause in self._journal.thread.pauses}
        if mirrored_by(self._top) != id:
            known = set()
        for index, task in enumerate(tasks):
            for question in task.interrupts if task.name in state.next else ():
                value, choices = to_json(question.value), _choices(question.response_schema)
                if (question.id, value) not in known:
                    records.append(Paused(TOP, index, task.name, question.id, value, choices))
        return records


def _choices(schema: Any) -> bytes:
    schema = schema if isinstance(schema, dict) else {}
    return to_json([True, False] if schema.get("type") == "boolean" else schema.get("enum"))
