"""Converts a run's live values to the records of its thread, and back."""

from contextlib import suppress
from typing import Any

from covey.protocol.splice import WORTH_COMPARING, Splice, extension, splice
from covey.workflows.codec import Codec
from covey.workflows.control import NodeError, Recovery, Send, Task
from covey.workflows.errors import GraphMismatch, InvalidValue, RunFailed
from covey.workflows.faults import UserCodeGuard
from covey.workflows.graph.plan import DEFERRED, Blueprint, Outcome
from covey.workflows.graph.schema import Values
from covey.workflows.graph.state import RunState, after, replace_rest
from covey.workflows.log.journal import Journal
from covey.workflows.log.plain import stored_names
from covey.workflows.log.records import Recovering, ResultRecord, Sent, StoredFailure, StoredTask
from covey.workflows.log.thread import Frame

_NO_FRAME = Frame()
TYPE_GUARD = UserCodeGuard("The validator of a stored type")


class Recorder:
    def __init__(self, graph: Blueprint, journal: Journal, frame: str) -> None:
        self._graph, self.journal, self._frame = graph, journal, frame
        self._argument_codecs: dict[tuple[str, str | None], tuple[Codec, Codec]] = {}

    @property
    def stored(self) -> Frame:
        return self.journal.thread.frames.get(self._frame, _NO_FRAME)

    def changes(self, state: RunState, *, whole: bool) -> dict[str, Splice]:
        """How the stored values must change. The state takes on any types they gain."""
        stored, values, changes = self.stored.values, state.values, {}
        if whole:
            changes = dict.fromkeys(stored, Splice(b""))
        for key in values if whole else state.replaced:
            data, values[key] = self._graph.fields[key].codec.dump(values[key])
            changes[key] = splice(stored.get(key), data)
        for key, length in () if whole else state.grown.items():
            old = stored.get(key)
            if old is None or not old.startswith((b"[", b"{")):
                old, length = None, 0
            added = after(values[key], length)
            data, typed = self._graph.fields[key].codec.dump(added)
            if typed is not added:
                replace_rest(values[key], length, typed)
            changes[key] = extension(old, data) if old else Splice(data)
        return changes

    def result(self, index: int, outcome: Outcome, *, pending: bool) -> ResultRecord:
        """A `pending` result is stored ahead of its barrier, so it may have to be read back."""
        updates = []
        for position, update in enumerate(outcome.updates):
            writes: dict[str, bytes | Splice] = {}
            for key, value in update.items():
                field = self._graph.fields[key]
                if pending:
                    data, typed = field.update_codec.dump(value)
                    if typed is not value:
                        outcome.updates[position] = {**outcome.updates[position], key: typed}
                else:
                    data = field.update_codec.encode(value)
                writes[key] = data
                if len(data) >= WORTH_COMPARING and not field.reducer:
                    old = self.stored.values.get(key)
                    writes[key] = splice(old, data) if old else data
            updates.append(writes)
        goto = self.pack_tasks(outcome.goto) if pending and outcome.goto else []
        return ResultRecord(
            self._frame, index, outcome.node, updates, goto, outcome.duration, outcome.failed
        )

    def pack_tasks(self, tasks: list[Task]) -> list[StoredTask]:
        """Each Send in `tasks` takes on the argument that a resumed run would give it."""
        packed: list[StoredTask] = []
        for index, task in enumerate(tasks):
            if isinstance(task, str):
                packed.append(task)
            elif isinstance(task, Recovery):
                packed.append(
                    Recovering(task.node, task.cause.node, StoredFailure.of(task.cause.error))
                )
            else:
                sent, tasks[index] = self._pack_send(task)
                packed.append(sent)
        return packed

    def _pack_send(self, send: Send) -> tuple[Sent, Send]:
        node, arg = send.node, send.arg
        typed: list[str] = []

        def dump(key: str | None, value: Any) -> tuple[bytes, Any]:
            declared, loose = self._argument(node, key)
            if declared is not loose:
                with suppress(InvalidValue):
                    dumped = declared.dump(value)
                    typed.append(key or "")
                    return dumped
            return loose.dump(value)

        if type(arg) is dict and all(type(key) is str for key in arg):
            parts, values = {}, {}
            for key, value in arg.items():
                parts[key], values[key] = dump(key, value)
            return Sent(node, parts, typed), Send(node, values)
        data, arg = dump(None, arg)
        return Sent(node, data, typed), Send(node, arg)

    def _argument(self, node: str, key: str | None) -> tuple[Codec, Codec]:
        """The codecs of a Send's argument, or of one key of it: often it is part of a state.

        The first takes only the declared type, and the second takes plain values too.
        """
        if codecs := self._argument_codecs.get((node, key)):
            return codecs
        label, receiver = f"The argument sent to {node!r}", self._graph.nodes[node]
        if key is None:
            codecs = Codec(label, receiver.action.takes), Codec(label, receiver.action.takes, Any)
        elif not (field := receiver.schema.fields.get(key) or self._graph.fields.get(key)):
            return self._argument_codecs.setdefault((node, ""), (plain := Codec(label), plain))
        elif field.holds_messages:
            codecs = field.codec, field.codec
        else:
            codecs = Codec(label, field.kind), Codec(label, field.kind, Any)
        self._argument_codecs[node, key] = codecs
        return codecs

    def _unpack_task(self, task: StoredTask) -> Task:
        if isinstance(task, str):
            return task
        if isinstance(task, Recovering):
            error = RunFailed(task.failure.type_name, task.failure.message)
            return Recovery(task.node, NodeError(task.failed, error))

        def load(key: str | None, data: bytes) -> Any:
            declared, loose = self._argument(task.node, key)
            return self.read(declared if (key or "") in task.typed else loose, data)

        if isinstance(task.arg, bytes):
            return Send(task.node, load(None, task.arg))
        return Send(task.node, {key: load(key, data) for key, data in task.arg.items()})

    def read(self, codec: Codec, data: bytes | bytearray) -> Any:
        """Load what the thread holds. If that no longer fits its type, the graph has changed."""
        try:
            with TYPE_GUARD:
                return codec.load(data, lenient=self.journal.thread.top.lenient)
        except InvalidValue as error:
            raise self._mismatch(f"{error}.") from None

    def _mismatch(self, problem: str) -> GraphMismatch:
        return GraphMismatch(self.journal.thread_id, problem)

    def _load(self, key: str, data: bytes | bytearray, *, update: bool = False) -> Any:
        if (field := self._graph.fields.get(key)) is None:
            raise self._mismatch(f"it holds the field {key!r}, which the state no longer has.")
        return self.read(field.update_codec if update else field.codec, data)

    def values(self, frame: Frame) -> Values:
        loaded = {key: self._load(key, data) for key, data in frame.values.items()}
        return self._graph.empty_values() | loaded

    def outcomes(self, frame: Frame) -> dict[int, Outcome]:
        """What the finished tasks of the frame's step wrote."""
        return {
            index: Outcome(
                result.node,
                [
                    {
                        key: self._load(key, frame.expand(key, w), update=True)
                        for key, w in u.items()
                    }
                    for u in result.updates
                ],
                [],
                result.duration,
                result.failed,
            )
            for index, result in frame.results.items()
        }

    def work(self, frame: Frame) -> tuple[list[Task], dict[int, Outcome]]:
        """The tasks of the frame's step, and the outcomes of those that have finished."""
        checkpoint, nodes = frame.checkpoint, self._graph.nodes
        later = [task for result in frame.results.values() for task in result.goto]
        for name in stored_names([*checkpoint.next, *later, *checkpoint.waiting.get(DEFERRED, [])]):
            if name not in nodes:
                raise self._mismatch(f"it is due to run the node {name!r}, which is gone.")
        if waiting := checkpoint.waiting.keys() - {DEFERRED}:
            for name in waiting - {join.name for node in nodes.values() for join in node.joins}:
                raise self._mismatch(f"it is part way through the join {name}, which is gone.")
        outcomes = self.outcomes(frame)
        for index, outcome in outcomes.items():
            outcome.goto = list(map(self._unpack_task, frame.results[index].goto))
        return list(map(self._unpack_task, checkpoint.next)), outcomes

    def check_new_fields(self, values: Values) -> None:
        known = self.journal.thread.fields
        for key in self._graph.required:
            if known and key not in known and key not in values:
                raise self._mismatch(f"the field {key!r} is new and has no default.")
