"""What a debate sweep varies, and who votes in it."""

import math
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from covey.bench.lab.debate.prompts import Prompts
from covey.bench.lab.experiment import MOST_AGENTS, check_count, overridden
from covey.bench.lab.layouts import lay_out
from covey.bench.lab.trial import numbered
from covey.consensus.tally import MAX_ROUNDS
from covey.protocol import ConfigError
from covey.topologies import Routes

Behaviour = Literal["misleading", "random", "silent"]
Place = Literal["hub", "leaf", "random"]
Rounds = Annotated[int, Meta(ge=1, le=MAX_ROUNDS)]
_AXES = ("size", "topology", "rounds", "faulty", "behaviour", "place")


class Condition(Struct, frozen=True):
    size: int
    topology: str
    rounds: int | Literal["settled"]
    faulty: int
    behaviour: str
    place: str

    @property
    def setting(self) -> str:
        """All but the topology, in words."""
        rounds = "until settled" if self.rounds == "settled" else f"{self.rounds} round"
        faults = f", {self.faulty} {self.behaviour} ({self.place})" * bool(self.faulty)
        return f"{self.size} voters, {rounds}{'s' * (self.rounds not in (1, 'settled'))}{faults}"

    def faulty_among(self, routes: Routes, members: Sequence[str], seed: str) -> list[str]:
        """The best connected members, the worst connected, or some that `seed` picks."""
        ranked = sorted(members, key=lambda member: -len(routes.neighbours(member)))
        if self.place == "random":
            return random.Random(seed).sample(members, self.faulty)
        return (ranked if self.place == "hub" else ranked[::-1])[: self.faulty]


class Study(Struct, kw_only=True):
    """Every combination of the values of the axes is a condition."""

    topology: Sequence[str] = ("mesh", "star", "chain")
    size: Sequence[Annotated[int, Meta(ge=2, le=MOST_AGENTS)]] = (5,)
    rounds: Sequence[Rounds | Literal["settled"]] = (2,)
    faulty: Sequence[Annotated[int, Meta(ge=0)]] = (0,)
    behaviour: Sequence[Behaviour] = ("misleading",)
    place: Sequence[Place] = ("hub",)
    voter: Sequence[str | dict[str, Any]] = ("scripted",)
    prompts: Prompts = Prompts()
    most_rounds: Rounds = 5
    limit: Annotated[int, Meta(ge=1)] | None = None
    seed: int = 0
    concurrency: Annotated[int, Meta(ge=1, le=64)] = 4
    timeout: Annotated[float, Meta(gt=0, le=3600)] = 300

    def conditions(self) -> list[Condition]:
        def each() -> Iterator[Condition]:
            for values in product(*(getattr(self, axis) for axis in _AXES)):
                # With nobody faulty, behaviour and place make no difference.
                condition = Condition(*values)
                yield condition if condition.faulty else replace(condition, behaviour="", place="")

        return list(dict.fromkeys(each()))

    def voters(self) -> list[dict[str, Any]]:
        """The table of each voter in turn. It has one of `scripted`, `model` and `run`."""
        return [_table(voter) for voter in self.voter]


def design(file: Path | None, flags: Mapping[str, Any]) -> Study:
    """Whatever can be found wrong without starting a process is raised here."""
    study = overridden(Study(), file, flags)
    study.size = sorted(study.size)
    check_count(math.prod(len(getattr(study, axis)) for axis in _AXES))
    if max(study.faulty) >= study.size[0]:
        raise ConfigError(
            f"{max(study.faulty)} faulty voters of {study.size[0]} leave no honest one. Give fewer."
        )
    if len(study.voters()) > study.size[-1]:
        raise ConfigError(f"There are {len(study.voter)} voters, so raise the size to match.")
    for size, topology in product(study.size, study.topology):
        lay_out(topology, numbered(size), study.seed)
    return study


def _table(voter: str | dict[str, Any]) -> dict[str, Any]:
    if isinstance(voter, str):
        kind, _, rest = voter.partition(":")
        if kind.lower() == "scripted":
            voter = {"scripted": float(rest) if re.fullmatch(r"\d*\.?\d+", rest) else rest or 0.6}
        elif kind.lower() == "agent":
            voter = {"run": rest}
        elif served := re.fullmatch(r"(.+?)@(https?://.+)", voter):
            voter = {"model": served[1], "base_url": served[2]}
        else:
            voter = {"model": voter}
    table = {key.lower(): value for key, value in voter.items()}
    match table:
        case {"scripted": int() | float() as skill, **others} if 0 <= skill <= 1 and not others:
            return table
        case {"run": str(), **others} if set(others) <= {"options"}:
            return table
        case {"model": str()}:
            return table
    raise ConfigError(
        f"A voter with {', '.join(table) or 'no keys'} will not do. Give `model` with its "
        "options, `run` with `options`, or `scripted` with a chance from 0 to 1."
    )
