"""What to sweep, from an experiment file and from flags."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_origin

import msgspec
from msgspec import Meta, Struct

from covey.bench.lab.layouts import LAYOUTS
from covey.bench.lab.trial import CLIENT, CONDITION, ROLE, Fault, Trial
from covey.bench.lab.workloads import WORKLOADS
from covey.protocol import ConfigError, LimitExceeded
from covey.protocol.limits import MIB
from covey.runtime.launcher.config import SettingsFile

S = TypeVar("S", bound=Struct)

MOST_AGENTS, MOST_TRIALS, MOST_REPEATS = 200, 2000, 1000

Milliseconds = Annotated[float, Meta(ge=0, le=60_000)]
_END = rf"({CLIENT}|{ROLE}-\d+)"
Edge = Annotated[str, Meta(pattern=f"^{_END}:{_END}$")]
# Such as 1,500 or 5,10,000, where a comma may not be meant as a separator.
_THOUSANDS = re.compile(r"^[1-9],\d{3}$|\d,0\d")
_UNITS = {"b": 1, "kb": 1000, "kib": 1024, "mb": 1_000_000, "mib": MIB}
_BUILT_IN = {*WORKLOADS, *(layout.partition(":")[0] for layout in LAYOUTS)}


class Experiment(Struct, kw_only=True):
    """Each list is an axis, and every combination of their values is run."""

    workload: Sequence[str] = ("documents",)
    topology: Sequence[str] = ("star", "mesh", "hierarchical")
    size: Sequence[Annotated[int, Meta(ge=2, le=MOST_AGENTS)]] = (4, 8, 16)
    payload: Sequence[Annotated[int, Meta(ge=1, le=MIB)]] = (200,)
    fault: Sequence[Fault] = ("none",)
    think_ms: Sequence[Milliseconds] = (0,)
    model_slots: Sequence[Annotated[int, Meta(ge=0)]] = (0,)
    latency_ms: Sequence[Milliseconds] = (0,)
    edge_latency_ms: dict[Edge, Milliseconds] = {}
    coalesce: bool = True
    documents: str = ""
    seed: int = 0
    repeats: Annotated[int, Meta(ge=1, le=MOST_REPEATS)] = 5
    duration: Annotated[float, Meta(ge=0, le=60)] = 0.3
    timeout: Annotated[float, Meta(gt=0, le=600)] = 120

    def conditions(self, size: int) -> Iterator[list[Trial]]:
        """For each condition at this size, its trial on every topology."""
        fixed = {name: getattr(self, name) for name in Trial.__struct_fields__}
        for values in product(*([size] if axis == "size" else fixed[axis] for axis in CONDITION)):
            settings = fixed | dict(zip(CONDITION, values, strict=True))
            # A model's slots make no difference when nobody thinks.
            if settings["think_ms"] or settings["model_slots"] == self.model_slots[0]:
                settings["model_slots"] *= bool(settings["think_ms"])
                yield [msgspec.convert(settings | {"topology": t}, Trial) for t in self.topology]

    def trials(self) -> list[Trial]:
        return [t for size in self.size for trials in self.conditions(size) for t in trials]

    def described(self) -> dict[str, str]:
        return {name: as_text(getattr(self, name)) for name in self.__struct_fields__}


def as_text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} = {as_text(each)}" for key, each in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(as_text, value))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


_LISTS = (*CONDITION, "topology")


def design(base: Experiment, file: Path | None, flags: Mapping[str, Any]) -> Experiment:
    experiment = overridden(base, file, flags)
    experiment.size = sorted(experiment.size)
    check_count(math.prod(len(getattr(experiment, axis)) for axis in _LISTS))
    return experiment


def check_count(count: int) -> None:
    if count > MOST_TRIALS:
        raise LimitExceeded(
            "The number of combinations", size=count, limit=MOST_TRIALS, remedy="Sweep fewer."
        )


def overridden(base: S, file: Path | None, flags: Mapping[str, Any]) -> S:
    """`base`, overridden by what the file sets, then by the flags."""
    if file:
        source = SettingsFile(file)
        table = source.known(source.table, type(base), ())
        if not table:
            raise source.error((), 'It sets nothing. Add lines such as topology = "star,mesh".')
        if isinstance(folder := table.get("documents"), str):
            table["documents"] = str(file.parent / folder)
        base = _amended(base, table, lambda key, problem: source.error((key,), problem))
    return _amended(
        base, flags, lambda key, problem: ConfigError(f"--{key.replace('_', '-')}: {problem}")
    )


def _amended(base: S, changes: Mapping[str, Any], error: Callable[[str, str], ConfigError]) -> S:
    types = {field.name: field.type for field in msgspec.structs.fields(base)}
    checked = {}
    for key, given in changes.items():
        listed = get_origin(types[key]) is Sequence
        try:
            value = msgspec.convert(
                _listed(key, given) if listed else given, types[key], strict=False
            )
        except (msgspec.ValidationError, ValueError) as problem:
            cause = str(problem).partition(" - at `")[0]
            raise error(key, f"{given!r:.80} will not do. {cause}. {_HINTS.get(key, '')}") from None
        # Voters are given by position, so a repeated one counts.
        checked[key] = list(dict.fromkeys(value)) if listed and key != "voter" else value
    return msgspec.structs.replace(base, **checked)


_HINTS = {
    "behaviour": "Choose from misleading, random and silent.",
    "place": "Choose from hub, leaf and random.",
    "rounds": "Give numbers from 1 to 20, or settled.",
    "fault": "Choose from none, kill-hub, kill-leaf, freeze-hub and freeze-leaf.",
    "payload": "Give sizes such as 200 or 10KB.",
    "edge_latency_ms": f"Name an edge by its ends, as in {ROLE}-0:{ROLE}-1 or {CLIENT}:{ROLE}-0.",
}


def _listed(key: str, given: Any) -> list[Any]:
    """One value, a list, or text with commas between values."""
    if isinstance(given, str) and _THOUSANDS.search(given.strip()):
        raise ValueError(
            "A comma separates values: leave it out of a number, or put a space after it"
        )
    items = given.split(",") if isinstance(given, str) else given
    items = items if isinstance(items, list) else [items]
    values = [_value(key, item.strip()) if isinstance(item, str) else item for item in items]
    if not (values := [value for value in values if value != ""]):
        raise ValueError("Give at least one value")
    return values


def _value(key: str, text: str) -> Any:
    if key == "payload" and (size := re.fullmatch(r"([\d.]+) ?([km]i?b|b)", text.lower())):
        return round(float(size[1]) * _UNITS[size[2]])
    if key == "rounds" and text.isdecimal():
        return int(text)
    # The names of users' own modules keep their case.
    plain = (
        key in ("fault", "behaviour", "place", "rounds")
        or re.sub(r":\d+$", "", text.lower()) in _BUILT_IN
    )
    return text.lower() if plain else text
