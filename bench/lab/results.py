"""The raw record of an experiment. Every table and chart is worked out from this."""

from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from covey.bench.lab.experiment import Experiment
from covey.bench.lab.journal import RESULTS
from covey.bench.lab.meter import MeterReading
from covey.bench.lab.trial import Trial
from covey.protocol import ConfigError
from covey.topologies import Topology

FORMAT = 1
FILE = RESULTS


class Sample(Struct, kw_only=True):
    """One repeat of one trial. Times are in seconds, and counts cover all its rounds."""

    rounds: list[float]
    processes: dict[str, MeterReading]
    server_cpu: float | None  # unknown for a server that the lab did not start
    recovery: float | None = None
    scores: list[float] = []  # of each round, if the workload gives them

    @property
    def seconds(self) -> float:
        return sum(self.rounds)

    @property
    def wall(self) -> float:
        return self.seconds / len(self.rounds)

    def sent(self, what: Literal["messages", "bytes", "envelopes", "resent"]) -> int:
        return sum(getattr(reading, what) for reading in self.processes.values())


class Cell(Struct, kw_only=True):
    """One trial and its samples. With a `problem`, such as a wrong answer, it has none."""

    trial: Trial
    topology: Topology
    members: list[str]
    unit: str
    operations: int  # in a round
    closed_form: int | None  # envelopes in a round
    samples: list[Sample] = []
    problem: str = ""


class Estimate(Struct, kw_only=True):
    """The simulation of one trial, beside the real run if there was one."""

    trial: Trial
    envelopes: int | None
    simulated: float | None  # None if the trial is too large to simulate.
    measured: float | None = None
    calibrated: bool = False

    @property
    def error(self) -> float | None:
        return self.simulated / self.measured - 1 if self.simulated and self.measured else None


class Results(Struct, kw_only=True):
    format: int = FORMAT
    started: str
    environment: dict[str, str]
    experiment: Experiment
    cells: list[Cell] = []
    estimates: list[Estimate] = []

    @property
    def cores(self) -> int:
        return int(self.environment["cores"])


class _Header(Struct):
    format: int


def load(path: Path) -> Results:
    """`path` is a run's folder, or the results.json in it."""
    file = path / FILE if path.is_dir() else path
    try:
        data = file.read_text(encoding="utf-8-sig")
        if (found := msgspec.json.decode(data, type=_Header).format) > FORMAT:
            raise ConfigError(f"{file} has format {found}, which is too new. Upgrade covey.")
        return msgspec.json.decode(data, type=Results)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise ConfigError(
            f"{file} holds no results: {error}. Name a folder that `covey bench topology` wrote."
        ) from None
