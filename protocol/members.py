"""What a fleet knows about each of its members."""

from typing import Literal

from msgspec import Struct

State = Literal["starting", "ready", "draining", "dead", "stopped"]

# Listeners and reducers are handlers too, under these prefixes.
TOPIC = "on:"
REDUCER = "reduce:"


class Method(Struct, frozen=True, omit_defaults=True):
    streams: bool = False
    at_most_once: bool = False


class Member(Struct, frozen=True, kw_only=True):
    """One replica of a role. The id outlives restarts; the incarnation is new at each."""

    id: str
    role: str
    state: State
    incarnation: str
    host: str = ""
    pid: int = 0
    launcher: str = ""
    concurrency: int = 1
    weight: float = 1.0
    methods: dict[str, Method] = {}
    topics: tuple[str, ...] = ()
    reducers: tuple[str, ...] = ()
    code_version: str = ""
    cause: str = ""

    @property
    def alive(self) -> bool:
        return self.state in ("starting", "ready", "draining")

    def offers(self, method: str) -> bool:
        if method.startswith(TOPIC):
            return method.removeprefix(TOPIC) in self.topics
        if method.startswith(REDUCER):
            return method.removeprefix(REDUCER) in self.reducers
        return method in self.methods
