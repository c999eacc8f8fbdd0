"""What the processes of a run agree on."""

from pathlib import Path

from msgspec import Struct

from covey.runtime import Access

FLEET, WORKER, MEMORY = "chaos", "worker", "memory"
# For each launcher.
REPLICAS = {WORKER: 3, MEMORY: 1}
# The nodes of the workflow. The second and third run side by side, and the fourth pauses.
STEPS = ("draft", "check", "price", "approve", "file")
CHUNKS = 5
TOPIC, CHOICES = "chaos", ("red", "green", "blue")


class Terms(Struct, frozen=True):
    broken: tuple[str, ...] = ()
    keep: float | None = None  # seconds until finished work is erased


class Part(Struct):
    name: str
    access: Access
    folder: str
    terms: Terms
    tasks: int = 0
    began: float = 0.0
    seconds: float = 0.0

    def record_of(self, name: str) -> Path:
        return Path(self.folder, f"{name}.record")
