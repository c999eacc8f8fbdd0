"""Which faults strike, and when. The seed fixes everything but the operating system's timing."""

import itertools
import random
from typing import Literal

from msgspec import Struct

Action = Literal["kill", "freeze", "partition", "roll"]
Victim = Literal["agent", "hub", "launcher", "client", "server", "leader", "role"]

_ACTIONS: tuple[Action, ...] = ("kill", "freeze")
_VICTIMS: tuple[Victim, ...] = ("agent", "hub", "launcher", "client")
_EACH = list(itertools.product(_ACTIONS, _VICTIMS))
# Every kind comes once before any repeats. After that, agents are hit the most, as in life.
_MORE = [*_EACH, *itertools.product(_ACTIONS, (_VICTIMS[0],) * 3)]
# Seconds from one fault of the bus to the next, which leaves a cluster time for its elections.
_BUS_EVERY, _CLUSTER_EVERY = 8.0, 16.0
# Some end before anyone is given up for dead, or before an election, and most after.
_LASTS = {
    ("kill", "server"): (0.1, 1.5),
    ("kill", "leader"): (2.0, 8.0),
    ("partition", "leader"): (3.0, 13.0),
}
_FAULTS_A_ROLL = 12
_FREEZE = (0.8, 3.0)
_TO_FINISH_ELSEWHERE = 2.0


class Fault(Struct, frozen=True):
    action: Action
    victim: Victim
    at: float = 0.0  # seconds from the start
    lasts: float = 0.0
    pick: int = 0  # chooses among the possible victims
    # A freeze that is aimed at a kind of work takes an agent that is in the middle of some. It goes
    # on until the fleet has given that agent up, and `lasts` counts from then.
    aim: str = ""

    @property
    def name(self) -> str:
        return f"{self.action} {self.victim}"

    @property
    def on_bus(self) -> bool:
        return self.victim in ("server", "leader")


def aimed_freezes(count: int, seconds: float) -> list[Fault]:
    """Freezes from which an agent wakes holding work that another has finished.

    Only these test fencing, and few of `schedule`'s are such: most end before the verdict, above
    all on a busy machine, where watchers are slow to blame.
    """
    return [
        Fault("freeze", "agent", at=slot * seconds / count, lasts=_TO_FINISH_ELSEWHERE, aim=aim)
        for slot, aim in zip(range(count), itertools.cycle(("task", "run")))
    ]


def schedule(seed: int, count: int, seconds: float, *, cluster: bool) -> list[Fault]:
    """Faults of processes overlap with each other, with rolls, and with faults of the bus."""
    chance = random.Random(f"{seed} {cluster}")

    def spread(kinds: list[tuple[Action, Victim]]) -> list[Fault]:
        return [
            Fault(
                *kind,
                at=(slot + chance.uniform(0.1, 0.5)) * seconds / len(kinds),
                lasts=chance.uniform(*_LASTS.get(kind, _FREEZE if "freeze" in kind else (0, 0))),
                pick=chance.randrange(1 << 16),
            )
            for slot, kind in enumerate(kinds)
        ]

    on_bus: list[tuple[Action, Victim]] = (
        [("kill", "leader"), ("partition", "leader")] if cluster else [("kill", "server")]
    )
    room = int(seconds / (_CLUSTER_EVERY if cluster else _BUS_EVERY))
    times = max(min(room, count // len(_EACH)), len(on_bus))
    on_bus = (on_bus * times)[: min(times, count)]
    rolls: list[tuple[Action, Victim]] = [("roll", "role")] * (count // _FAULTS_A_ROLL)
    others = (_EACH + _MORE * count)[: count - len(on_bus) - len(rolls)]
    chance.shuffle(others)
    return sorted(spread(on_bus) + spread(rolls) + spread(others), key=lambda fault: fault.at)
