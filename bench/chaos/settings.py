"""The names and settings that all the processes of a chaos run share."""

from pathlib import Path

from msgspec import Struct

from covey.runtime import Access

FLEET = "chaos"
WORKER, MEMORY, DAG, VERTICES, HOSTED = ROLES = "worker", "memory", "dag", "vertices", "hosted"
# Each launcher starts this many workers, and one replica of each other role.
WORKERS = 3
# The role that serves each kind of thread: a state graph's, a DAG's and a LangGraph graph's.
THREADS = {"run": WORKER, "dag": DAG, "hosted": HOSTED}
# The nodes of all three. The second and third run side by side, and the fourth pauses.
STEPS = ("draft", "check", "price", "approve", "file")
CHUNKS = 5
# A vertex program passes a message this many times around a ring of this many vertices.
HOPS = 8
SCHEDULE, TICK_EVERY = "beat", 0.5
TOPIC, CHOICES = "chaos", ("red", "green", "blue")


class Tampering(Struct, frozen=True):
    """The guarantees to break on purpose, and how soon a soak erases finished work."""

    broken: tuple[str, ...] = ()
    keep: float | None = None  # seconds until finished work is erased


class ProcessSettings(Struct):
    name: str
    access: Access
    folder: str
    tampering: Tampering
    cluster: bool
    roles: tuple[str, ...]
    tasks: int = 0
    first_tick: float = 0.0  # The client that is given this collects the schedule's tasks.
    began: float = 0.0
    seconds: float = 0.0

    def record_of(self, name: str) -> Path:
        return Path(self.folder, f"{name}.record")
