"""Questions with their votes and their truth, and the sets that can be made from a set of them."""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from covey.protocol import ConfigError

PANEL_SIZES = (3, 5)
COPIES = 4
# On fewer items than this, one answer moves a score by more than a point.
FEWEST_ITEMS = 100


@dataclass(frozen=True)
class Item:
    choices: dict[str, str]
    truth: str | None


def panels_of(sets: Mapping[str, Sequence[Item]], most: int) -> dict[str, list[Item]]:
    """Up to `most` panels of each size from each of `sets`."""
    drawn = {
        f"{name}: {voters}": shared
        for name, items in sets.items()
        for size in PANEL_SIZES
        for voters, shared in panels(items, size, most).items()
    }
    if not drawn:
        raise ConfigError(
            f"No three voters were found who share {FEWEST_ITEMS} items. Give a larger set."
        )
    return drawn


def panels(items: Sequence[Item], size: int, most: int) -> dict[str, list[Item]]:
    """Draw up to `most` panels of `size` voters, each with the items that it answered together.

    In a crowd, few voters see the same items, so the panels are drawn from those who shared one.
    """
    chance, drawn = random.Random(size), dict[tuple[str, ...], list[Item]]()
    full = [item for item in items if len(item.choices) >= size]
    for item in chance.choices(full, k=50 * most) if full else ():
        voters = tuple(sorted(chance.sample(sorted(item.choices), size)))
        shared = [each for each in full if all(voter in each.choices for voter in voters)]
        if len(shared) >= FEWEST_ITEMS:
            drawn[voters] = [Item({v: i.choices[v] for v in voters}, i.truth) for i in shared]
        if len(drawn) == most:
            break
    return {
        " + ".join(voters): shared
        for voters, shared in drawn.items()
        if any(item.truth is not None for item in shared)
    }


def with_copies(items: Sequence[Item]) -> list[Item]:
    """Add copies of the least accurate voter among those with half as many votes as the busiest."""
    marks: dict[str, list[bool]] = defaultdict(list)
    for item in items:
        if item.truth is not None:
            for voter, choice in item.choices.items():
                marks[voter].append(choice == item.truth)
    busiest = max(map(len, marks.values()))
    regulars = [voter for voter in sorted(marks) if 2 * len(marks[voter]) >= busiest]
    worst = min(regulars, key=lambda voter: fmean(marks[voter]))
    copies = [f"{worst} (copy {number})" for number in range(COPIES)]
    return [
        Item(item.choices | dict.fromkeys(copies, item.choices[worst]), item.truth)
        if worst in item.choices
        else item
        for item in items
    ]
