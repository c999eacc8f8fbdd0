"""The fleet at one moment. Routes, and who may be given work, follow from it alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

from msgspec import Struct

from covey.protocol import InvalidName, Member, UnknownMethod, UnknownTarget
from covey.protocol.members import REDUCER
from covey.protocol.names import natural_order
from covey.topologies import Mesh, Routes, Topology

WATCHERS = 2


class FleetSpec(Struct, frozen=True):
    """What holds for the whole fleet: its topology, and roles that exist even with no replica."""

    topology: Topology = Mesh()
    roles: tuple[str, ...] = ()


class TaskSettings(Struct, frozen=True):
    """What every worker and submitter must know about durable tasks."""

    queues: dict[str, tuple[str, ...]] = {}  # the methods of each role that have been given tasks
    paused: frozenset[str] = frozenset()
    keep: float = 7 * 86_400.0
    max_bytes: int = 0  # The budget for tasks, or 0 for the default.
    budgets: dict[str, int] = {}  # Those of the other kinds of data, where one has been set.
    room: int = 0  # What the server can store, or 0 until it is measured.
    scheduled: bool = False  # Whether the fleet has ever had a schedule.
    # In a test, when the clock was moved forward, by the server's own time, and by how much.
    skips: tuple[tuple[float, float], ...] = ()

    @property
    def skipped(self) -> float:
        return sum(seconds for _, seconds in self.skips) if self.skips else 0.0

    def time_of(self, stamp: float) -> float:
        """What the fleet's clock read when the server stamped a message."""
        return stamp + sum(seconds for at, seconds in self.skips if at <= stamp)

    def budget(self, kind: str) -> int:
        return self.max_bytes if kind == "tasks" else self.budgets.get(kind, 0)


@dataclass(frozen=True)
class View:
    spec: FleetSpec | None = None
    members: Mapping[str, Member] = field(default_factory=dict)
    revisions: Mapping[str, int] = field(default_factory=dict)
    sequence: int = 0
    tasks: TaskSettings = field(default_factory=TaskSettings)
    # The members as they were one write ago, and whose record that write changed.
    _step: tuple[Mapping[str, Member], str] | None = field(default=None, compare=False, repr=False)

    def with_record(self, record: Member | FleetSpec | TaskSettings, revision: int) -> "View":
        if isinstance(record, TaskSettings):
            return replace(self, tasks=record, sequence=revision)
        if isinstance(record, FleetSpec):
            return replace(self, spec=record, sequence=revision)
        members = {**self.members, record.id: record}
        revisions = {**self.revisions, record.id: revision}
        step = self.members, record.id
        return replace(self, members=members, revisions=revisions, sequence=revision, _step=step)

    def without(self, member: str) -> "View":
        others = {id: other for id, other in self.members.items() if id != member}
        return replace(self, members=others, _step=None)

    @property
    def topology(self) -> Topology:
        return (self.spec or FleetSpec()).topology

    @cached_property
    def routes(self) -> Routes:
        return self.topology.routes({m.id: m.role for m in self.alive if m.state == "ready"})

    @cached_property
    def ordered(self) -> list[Member]:
        return [self.members[id] for id in sorted(self.members, key=natural_order)]

    @cached_property
    def alive(self) -> list[Member]:
        return [member for member in self.ordered if member.alive]

    @cached_property
    def dead(self) -> frozenset[str]:
        return frozenset(id for id, member in self.members.items() if member.state == "dead")

    @cached_property
    def roles(self) -> Mapping[str, list[Member]]:
        roles: dict[str, list[Member]] = {role: [] for role in (self.spec or FleetSpec()).roles}
        for member in self.ordered:
            roles.setdefault(member.role, []).append(member)
        return roles

    def named(self, target: str) -> list[Member]:
        """Every record, of the living and the dead, that a role or a member's id stands for."""
        if _as_name(target, "role") in self.roles:
            return self.roles[target]
        if target in self.members:
            return [self.members[target]]
        raise UnknownTarget(target, self.roles)

    def workers(self, target: str, method: str) -> list[Member]:
        """Who can be given `method` now. Nobody, while that may yet change, is not an error."""
        named, method = self.named(target), _as_name(method, "method")
        ready = [member for member in named if member.state == "ready"]
        if able := [member for member in ready if member.offers(method)]:
            resting = self.topology.resting(self.routes)
            return [member for member in able if member.id not in resting] or able
        known = [member for member in named if member.state != "stopped"] if ready else named
        described = [member for member in known if member.code_version]
        if described and not any(member.offers(method) for member in described):
            if not ready and any(member.state == "starting" for member in named):
                return []
            if method.startswith(REDUCER):
                reducers = {name for member in described for name in member.reducers}
                raise UnknownMethod(target, method.removeprefix(REDUCER), reducers, "reducer")
            raise UnknownMethod(target, method, {n for m in described for n in m.methods})
        return []

    def leavers(self, target: str, method: str) -> list[Member]:
        """Who is draining, and would still serve `method` so that other work can finish."""
        return [m for m in self.named(target) if m.state == "draining" and m.offers(method)]

    def holds(self, member: Member) -> bool:
        """Whether this very incarnation is still alive."""
        now = self.members.get(member.id)
        return now is not None and now.alive and now.incarnation == member.incarnation

    def lost_since(self, earlier: "View") -> list[str]:
        # Every node asks several times at every change, so the usual cases search nothing.
        before = earlier.members
        if before is self.members:
            return []
        if self._step and self._step[0] is before:
            was = before.get(self._step[1])
            changed = [was] if was else []
        else:
            changed = [m for id, m in before.items() if self.members.get(id) is not m]
        return [m.id for m in changed if m.alive and not self.holds(m)]

    def watched_by(self, watcher: str) -> list[Member]:
        """The next members around a ring, so each has the same few watchers at any size."""
        ring = sorted(self.members)  # Every member asks at every change, and `alive` costs more.
        me = self.members.get(watcher)
        place = ring.index(watcher) if me and me.alive else 0
        others = (self.members[id] for id in ring[place:] + ring[:place] if id != watcher)
        return list(islice((member for member in others if member.alive), WATCHERS))


def _as_name(given: object, what: str) -> str:
    if not isinstance(given, str):
        raise InvalidName(f"{given!r:.80} is not text. Give the {what}'s name, in quotes.")
    return given
