"""A published claim about eight agents that analyse documents, and whether a run bears it out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from covey.bench.lab.experiment import Experiment
from covey.bench.lab.inference import Interval
from covey.bench.lab.results import Cell
from covey.bench.lab.summary import grouped, slowdown

CLAIM = (
    "The claim: for eight agents analysing documents, a hierarchy of two layers of four takes 8 s, "
    "a star 12 s with its hub saturated, and a mesh 18 s with six times the star's messages."
)
# Four leaders with one worker each are two layers of four.
HIERARCHIES = {"groups:4": "two layers of four", "groups:2": "two groups of four"}

EXPERIMENT = Experiment(
    workload=["documents", "documents-led"],
    topology=["star", "mesh", *HIERARCHIES],
    size=[8],
    think_ms=[0, 20],
    model_slots=[0, 4, 1],
    duration=0.1,
)


@dataclass(frozen=True)
class ClaimFinding:
    """Ratios are to the star's time: the claim has 0.67 for a hierarchy and 1.5 for the mesh."""

    star: Cell
    mesh: Cell
    ratios: dict[str, Interval]

    def verdict(self, hierarchy: str) -> str:
        """Whether that hierarchy beats the star, and the star beats the mesh."""
        tree, mesh = self.ratios[hierarchy], self.ratios["mesh"]
        if tree.high < 1 < mesh.low:
            return "holds"
        return "does not hold" if tree.low > 1 or mesh.high < 1 else "within noise"


def findings(cells: Iterable[Cell]) -> Iterator[ClaimFinding]:
    """One for each condition in which all the claim's topologies ran."""
    for rivals in grouped(cells):
        trial = rivals[0].trial
        named = {cell.trial.topology: cell for cell in rivals if cell.samples}
        if (
            trial.workload in EXPERIMENT.workload
            and trial.size in EXPERIMENT.size
            and named.keys() >= set(EXPERIMENT.topology)
        ):
            star, among = named["star"], len(EXPERIMENT.topology)
            ratios = {name: slowdown(named[name], star, among) for name in ("mesh", *HIERARCHIES)}
            yield ClaimFinding(star, named["mesh"], ratios)
