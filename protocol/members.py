"""What a fleet knows about each of its members."""

from typing import Literal

from msgspec import Struct

State = Literal["starting", "ready", "draining", "dead", "stopped"]

# Listeners, reducers and the turns of keyed work are handlers too, under these prefixes.
TOPIC = "on:"
REDUCER = "reduce:"
TURN = "turn:"
# Every role with actors has this handler.
DELETE_ACTOR = TURN + "delete"


class Method(Struct, frozen=True, omit_defaults=True):
    """What a caller needs to know about a handler before it calls.

    Attributes:
        streams: Whether the handler yields chunks instead of returning one result.
        at_most_once: Whether a call must not be repeated when its replica is lost.
        passive: Whether the handler only waits for other work, and so holds no slot.
        actor: Whether the handler belongs to an actor, so that a call needs a key.
        read_only: Whether such a handler commits nothing.
    """

    streams: bool = False
    at_most_once: bool = False
    passive: bool = False
    actor: bool = False
    read_only: bool = False


class Member(Struct, frozen=True, kw_only=True):
    """One replica of a role.

    Attributes:
        id: Its name, such as `reader-2`, which stays the same across restarts.
        role: The role that it serves.
        state: "starting", "ready", "draining", "dead" or "stopped".
        incarnation: An id that is new at each restart.
        host: The machine that runs it.
        pid: Its process id on that machine.
        launcher: The id of the launcher that started it.
        concurrency: How many handlers it runs at once.
        tenant_concurrency: How much of one tenant's work its role may run at once.
        tenant_rate: How much of one tenant's work its role may start, and in how many seconds.
        weight: The weight of its votes.
        methods: Its handlers, by name.
        topics: The broadcast topics that it listens to.
        reducers: The names of the reducers that it offers to `gather`.
        code_version: The version of the code that it runs.
        cause: Why it died or stopped, if it did.
    """

    id: str
    role: str
    state: State
    incarnation: str
    host: str = ""
    pid: int = 0
    launcher: str = ""
    concurrency: int = 1
    tenant_concurrency: int | None = None
    tenant_rate: tuple[int, float] | None = None
    weight: float = 1.0
    methods: dict[str, Method] = {}
    topics: tuple[str, ...] = ()
    reducers: tuple[str, ...] = ()
    code_version: str = ""
    cause: str = ""

    @property
    def alive(self) -> bool:
        """Whether it is starting, ready or draining."""
        return self.state in ("starting", "ready", "draining")

    def offers(self, method: str) -> bool:
        """Say whether this replica can serve `method`.

        Args:
            method: A handler name, `on:TOPIC` for a listener, or `reduce:NAME` for a reducer.
        """
        if method.startswith(TOPIC):
            return method.removeprefix(TOPIC) in self.topics
        if method.startswith(REDUCER):
            return method.removeprefix(REDUCER) in self.reducers
        return method in self.methods or method.startswith(TURN)
