"""What is known when no plan is left, and ways to divide the goal then."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from covey.agents.chat.delegation import consult
from covey.agents.chat.protocol import Ask
from covey.agents.chat.serving import ChatRole
from covey.agents.planner.tools import name_of
from covey.protocol import decode, encode
from covey.protocol.signatures import holding, json_schema
from covey.runtime import Fleet

MAX_PARTS = 16


class Attempt(Struct, frozen=True):
    """A plan that was run for `goal`: its tools in order as `path`, and `errors` by tool."""

    goal: str
    path: list[str]
    errors: dict[str, str]


@dataclass(frozen=True)
class Impasse:
    """What a splitter is told when no plan is left.

    Attributes:
        want: The type that is wanted.
        reason: Why there is no plan.
        reachable: The types that are held or can still be made.
        tried: The plans that were run.
        fleet: The planner's fleet, if it has one.
    """

    want: Any
    reason: str
    reachable: Sequence[Any]
    tried: Sequence[Attempt]
    fleet: Fleet | None


@dataclass(frozen=True)
class Split:
    """A way to divide a goal.

    Attributes:
        parts: The types to make in place of the goal.
        combine: Takes their values in order, and returns the goal.
    """

    parts: Sequence[Any]
    combine: Callable[..., Any]


Splitter = Callable[[Impasse], Split | Awaitable[Split | None] | None]
"""A plain or async function that divides a goal, or returns None if it cannot."""


def _described(kind: Any) -> str:
    return f"{name_of(kind)}: {encode(json_schema(kind)).decode()}"


def split_by(model: ChatRole | str) -> Splitter:
    """The model picks the parts among what can be had, and then writes the goal from them."""

    async def split(impasse: Impasse) -> Split | None:
        kinds = {name_of(kind): kind for kind in impasse.reachable}
        if not kinds:
            return None
        question = (
            f"No tool makes this goal.\n{_described(impasse.want)}\n\nThese can be made:\n"
            + "\n".join(map(_described, kinds.values()))
            + "\n\nList the parts from which you could write the goal, inventing nothing. "
            "If they would not be enough, list none."
        )
        choice = {"type": "array", "items": {"enum": list(kinds)}, "maxItems": MAX_PARTS}
        chosen = await consult(model, Ask(question, output=holding("parts", choice)), impasse.fleet)
        names = list(dict.fromkeys(chosen["parts"]))

        async def combine(*values: Any) -> Any:
            parts = encode(dict(zip(names, values, strict=True))).decode()
            text = f"Write the {name_of(impasse.want)} from these parts alone:\n{parts}"
            ask = Ask(text, output=holding("goal", json_schema(impasse.want)))
            return decode(encode((await consult(model, ask, impasse.fleet))["goal"]), impasse.want)

        return Split([kinds[name] for name in names], combine) if names else None

    return split
