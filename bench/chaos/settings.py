"""The names and settings that all the processes of a chaos run share."""

from pathlib import Path

from msgspec import Struct

from covey.runtime import Access

FLEET, WORKER, MEMORY = "chaos", "worker", "memory"
# Each launcher starts this many replicas of each role.
REPLICAS = {WORKER: 3, MEMORY: 1}
# The nodes of the workflow. The second and third run side by side, and the fourth pauses.
STEPS = ("draft", "check", "price", "approve", "file")
CHUNKS = 5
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
    tasks: int = 0
    began: float = 0.0
    seconds: float = 0.0

    def record_of(self, name: str) -> Path:
        return Path(self.folder, f"{name}.record")
