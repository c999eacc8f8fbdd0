"""Between a run's live values and the records of its thread."""

from typing import Any

from covey.workflows.codec import Codec
from covey.workflows.control import NodeError, Recovery, Send, Task
from covey.workflows.errors import GraphMismatch, InvalidValue, RunFailed
from covey.workflows.graph.plan import DEFERRED, Graph, Outcome
from covey.workflows.graph.schema import Values
from covey.workflows.graph.state import State, after, first, joined
from covey.workflows.log.journal import Journal
from covey.workflows.log.plain import stored_names
from covey.workflows.log.records import Failure, Recovering, Result, Sent, StoredTask
from covey.workflows.log.splice import WORTH_COMPARING, Splice, extension, splice
from covey.workflows.log.thread import Frame

_NO_FRAME = Frame()


class Recorder:
    def __init__(self, graph: Graph, journal: Journal, frame: str) -> None:
        self._graph, self.journal, self._frame = graph, journal, frame
        self._argument_codecs: dict[tuple[str, str | None], Codec] = {}

    @property
    def stored(self) -> Frame:
        return self.journal.thread.frames.get(self._frame, _NO_FRAME)

    def changes(self, state: State, *, whole: bool) -> dict[str, Splice]:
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
                values[key] = joined(first(values[key], length), type(added)(typed))
            changes[key] = extension(old, data) if old else Splice(data)
        return changes

    def result(self, index: int, outcome: Outcome, *, pending: bool) -> Result:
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
        return Result(
            self._frame, index, outcome.node, updates, goto, outcome.duration, outcome.failed
        )

    def pack_tasks(self, tasks: list[Task]) -> list[StoredTask]:
        return [task if isinstance(task, str) else self._pack_task(task) for task in tasks]

    def _pack_task(self, task: Send | Recovery) -> StoredTask:
        if isinstance(task, Recovery):
            return Recovering(task.node, task.cause.node, Failure.of(task.cause.error))
        node, arg = task.node, task.arg
        if type(arg) is dict and all(type(key) is str for key in arg):
            return Sent(node, {k: self._argument(node, k).dump(v)[0] for k, v in arg.items()})
        return Sent(node, self._argument(node, None).dump(arg)[0])

    def _argument(self, node: str, key: str | None) -> Codec:
        """The codec of a Send's argument, or of one key of it: often it is part of a state."""
        if codec := self._argument_codecs.get((node, key)):
            return codec
        label, receiver = f"The argument sent to {node!r}", self._graph.nodes[node]
        if key is None:
            codec = Codec(label, receiver.action.takes, Any)
        elif field := receiver.schema.fields.get(key) or self._graph.fields.get(key):
            codec = field.codec if field.holds_messages else Codec(label, field.kind, Any)
        else:
            return self._argument_codecs.setdefault((node, ""), Codec(label))
        self._argument_codecs[node, key] = codec
        return codec

    def _unpack_task(self, task: StoredTask) -> Task:
        if isinstance(task, str):
            return task
        if isinstance(task, Recovering):
            error = RunFailed(task.failure.type_name, task.failure.message)
            return Recovery(task.node, NodeError(task.failed, error))
        if isinstance(task.arg, bytes):
            return Send(task.node, self._argument(task.node, None).load(task.arg))
        arg = {key: self._argument(task.node, key).load(data) for key, data in task.arg.items()}
        return Send(task.node, arg)

    def _mismatch(self, problem: str) -> GraphMismatch:
        return GraphMismatch(self.journal.thread_id, problem)

    def _load(self, key: str, data: bytes | bytearray, *, update: bool = False) -> Any:
        if (field := self._graph.fields.get(key)) is None:
            raise self._mismatch(f"it holds the field {key!r}, which the state no longer has.")
        try:
            return (field.update_codec if update else field.codec).load(data)
        except InvalidValue as error:
            raise self._mismatch(f"{error}.") from None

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
