"""Runs a DAG as the one node of a state graph, each task a durable call inside it.

So DAGs get threads, pauses, streams and takeover from the same engine.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

from msgspec import Raw

from covey.protocol import decode, encode, suggest
from covey.workflows.codec import Codec
from covey.workflows.control import START
from covey.workflows.copies import SCALARS, detached
from covey.workflows.dag.schedule import KINDS, DagJob, Definition, Key, Kind, Schedule
from covey.workflows.engine.runtime import Runtime, get_runtime
from covey.workflows.engine.workers import Workers
from covey.workflows.errors import (
    GraphInterrupt,
    GraphMismatch,
    HandOver,
    InvalidGraph,
    InvalidUpdateError,
    TaskFailed,
)
from covey.workflows.graph.drawing import Drawing, DrawnEdge
from covey.workflows.graph.nodes import Action, GraphNode
from covey.workflows.graph.plan import Blueprint
from covey.workflows.graph.schema import Schema, StateField, Values

Added = tuple[str, Key, dict[str, Any]]

# A finished task: its output, the branches it chose and the tasks it added, stored as one.
_Stored = tuple[Raw, list[str], list[tuple[str, Key, dict[str, Raw]]]]


def spawn(template: str, key: Key, /, **arguments: Any) -> None:
    """From a DAG's task, add the task `template:key`, to start when this one has finished.

    Args:
        template: A name given to `Dag.add_template`.
        key: Identifies the instance. Repeating a key with the same arguments does nothing.
        **arguments: The instance's arguments.

    Raises:
        InvalidGraph: The caller is not a task of a Dag.
    """
    if (added := get_runtime().added) is None:
        raise InvalidGraph("spawn() works only in a task of a Dag. In a StateGraph, use Send.")
    added.append((template, key, detached(arguments)))


class DagRunner:
    def __init__(
        self,
        definitions: Mapping[str, Definition],
        successors: Mapping[str, Sequence[str]],
        limits: Mapping[Kind, int],
    ) -> None:
        self.definitions, self.successors, self.limits = definitions, successors, limits
        # What the run's input may hold, and for what it must hold, a task that needs it.
        self.inputs: dict[str, Any] = {}
        self.needed: dict[str, str] = {}
        for name, definition in definitions.items():
            for parameter in () if definition.spawners else definition.unfed:
                if self.inputs.get(parameter, Any) is Any:
                    self.inputs[parameter] = definition.parameters[parameter]
                if parameter not in definition.action.signature.optional:
                    self.needed.setdefault(parameter, name)

    def input_codec(self, name: str) -> Codec:
        return Codec(f"The input {name!r}", self.inputs.get(name, Any))

    def output_codec(self, name: str) -> Codec:
        template = name
        while template and template not in self.definitions:
            template = template.rpartition(":")[0]
        kind = self.definitions[template].action.returns if template else Any
        return Codec(f"The output of {name!r}", kind)

    def argument_codec(self, template: str, name: str) -> Codec:
        return Codec(f"{name!r} of {template!r}", self.definitions[template].parameters[name])

    def check_added(self, job: DagJob, added: Sequence[Added]) -> None:
        for template, _, arguments in added:
            definition = self.definitions.get(template)
            if definition is None or job.definition not in definition.spawners:
                raise InvalidGraph(
                    f"{job.name!r} may not spawn {template!r}. Declare it with "
                    f"add_template({template!r}, ..., spawned_by={job.definition!r})."
                )
            for unknown in arguments.keys() - set(definition.unfed):
                known = suggest(unknown, definition.unfed)
                raise InvalidGraph(f"{template!r} takes no {unknown!r}. {known}")

    def draw(self) -> Drawing:
        edges = []
        for name, definition in self.definitions.items():
            labels = {
                target: str(label)
                for choice in definition.choices
                for label, path in choice.branches.items()
                for target in path
            }
            for target in dict.fromkeys(self.successors[name]):
                maybe = target in labels or bool(self.definitions[target].spawners)
                edges.append(DrawnEdge(name, target, labels.get(target, ""), conditional=maybe))
        return Drawing(list(self.definitions), edges)


class _DagExecution:
    def __init__(self, plan: DagRunner, given: Mapping[str, Any], runtime: Runtime[Any]) -> None:
        self._plan, self._runtime = plan, runtime
        self._schedule = Schedule(plan.definitions, plan.successors, given)
        self._free = dict(plan.limits)
        self._workers = {kind: Workers(limit) for kind, limit in plan.limits.items()}
        self._group = asyncio.TaskGroup()
        self._failure: tuple[str, BaseException] | None = None
        self._paused = False

    async def run(self) -> dict[str, Any]:
        async with self._group:
            self._start_ready()
        if self._failure:
            name, error = self._failure
            recorder = self._runtime.run.recorder
            if isinstance(error, GraphMismatch) or (recorder and recorder.journal.broken):
                raise error
            raise TaskFailed(name, error, self._schedule.outputs) from error
        if any(self._schedule.ready.values()):
            raise HandOver
        if self._paused:
            raise GraphInterrupt
        return self._schedule.outputs

    def _start_ready(self) -> None:
        if self._runtime.run.must_hand_over:
            return
        for kind in KINDS:
            ready = self._schedule.ready[kind]
            while ready and self._free[kind] and not self._failure:
                self._free[kind] -= 1
                self._group.create_task(self._perform(ready.popleft(), kind))

    async def _perform(self, job: DagJob, kind: Kind) -> None:
        """A pause holds back only what depends on it. After a failure, nothing new starts."""
        try:
            stored = self._runtime.recall(job.name)
            finished = self._load(job, stored) if stored else await self._call(job, kind)
            self._schedule.finish(job, *finished)
        except GraphInterrupt:
            self._paused = True
        except (Exception, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            self._failure = self._failure or (job.name, error)
        self._free[kind] += 1
        self._start_ready()

    async def _call(self, job: DagJob, kind: Kind) -> tuple[Any, list[str], list[Added]]:
        plan, runtime = self._plan, self._runtime
        definition = plan.definitions[job.definition]
        output, inner = await runtime.call_within(
            job.name,
            definition.action,
            self._workers[kind],
            lambda: ((), {**definition.arguments, **_own(job.arguments)}),
            may_spawn=True,
        )
        added = inner.added or []
        plan.check_added(job, added)
        recorder, packed = runtime.run.recorder, []
        with definition.action.guard:
            data, output = plan.output_codec(job.name).dump(output) if recorder else (b"", output)
            output = detached(output)
            chosen = [
                name
                for choice in definition.choices
                for name in choice.targets(job.name, detached(output))
            ]
            for name, key, given in added if recorder else ():
                parts = {}
                for k, value in given.items():
                    part, given[k] = plan.argument_codec(name, k).dump(value)
                    parts[k] = Raw(part)
                packed.append((name, key, parts))
        if recorder:
            await runtime.remember(job.name, encode((Raw(data), chosen, packed)))
        runtime.run.emit("updates", {job.name: detached(output)})
        return output, chosen, added

    def _load(self, job: DagJob, stored: bytes) -> tuple[Any, list[str], list[Added]]:
        plan, recorder = self._plan, self._runtime.run.recorder
        assert recorder
        output, chosen, packed = decode(stored, _Stored)
        plan.check_added(job, packed)
        added = [
            (
                name,
                key,
                {
                    k: recorder.read(plan.argument_codec(name, k), bytes(v))
                    for k, v in given.items()
                },
            )
            for name, key, given in packed
        ]
        return recorder.read(plan.output_codec(job.name), bytes(output)), chosen, added


def _own(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Copies for one attempt, so that a task can change nothing but its own output."""
    return {k: v if type(v) in SCALARS else deepcopy(v) for k, v in arguments.items()}


class _ByKey(Codec):
    """A dict whose values each have a type of their own."""

    def __init__(self, label: str, codec_of: Callable[[str], Codec]) -> None:
        super().__init__(label)
        self._codec_of = codec_of

    def load(self, data: bytes | bytearray, *, lenient: bool = False) -> Any:
        parts = decode(bytes(data), dict[str, Raw])
        return {
            key: self._codec_of(key).load(bytes(part), lenient=lenient)
            for key, part in parts.items()
        }


class _Ends(Schema):
    """The state is {"input": ..., "outputs": ...}; callers see only the dicts inside."""

    def __init__(self, plan: DagRunner) -> None:
        self._plan = plan
        self.is_root, self.has_rules, self.required = False, False, []
        self.fields = {name: StateField(name, Any) for name in ("input", "outputs")}
        for field, codec_of in zip(
            self.fields.values(), (plan.input_codec, plan.output_codec), strict=True
        ):
            field.codec = field.update_codec = _ByKey(f"The DAG's {field.name}", codec_of)

    def convert(self, plain: Any) -> Any:
        if not isinstance(plain, dict):
            return plain
        return {name: self._plan.input_codec(name).convert(value) for name, value in plain.items()}

    def receive(self, given: Any) -> Any:
        if not isinstance(given, dict):
            raise InvalidUpdateError(f"A DAG's input is {given!r:.80}. Use a dict of arguments.")
        for name in given.keys() - self._plan.inputs.keys():
            raise InvalidUpdateError(f"No task takes {name!r}. {suggest(name, self._plan.inputs)}")
        for name in self._plan.needed.keys() - given.keys():
            raise InvalidUpdateError(
                f"Task {self._plan.needed[name]!r} has no value for {name!r}. "
                "Put one in the input, or add a data edge."
            )
        return {"input": given, "outputs": {}}

    def select(self, values: Values) -> Any:
        return {name: values[name] for name in self._plan.inputs if name in values}

    def pick(self, values: Values) -> Any:
        return dict(values["outputs"])

    def view(self, values: Values) -> Any:
        return values["input"]


def as_graph(plan: DagRunner, name: str) -> Blueprint:
    async def tasks(given: dict[str, Any], runtime: Runtime[Any]) -> Values:
        return {"outputs": await _DagExecution(plan, given, runtime).run()}

    ends = _Ends(plan)
    nodes = {
        START: GraphNode(START, Action(START, dict), ends, edges=["tasks"]),
        "tasks": GraphNode("tasks", Action("tasks", tasks), ends, announces=False),
    }
    return Blueprint(name, nodes, ends.fields, ends, ends, plan.draw)
