"""Who sides with whom in split votes, and what that says about copies and factions.

Agreement reveals skill only if voters err independently. Then the weak agree with the strong, and
with the verdict, at least as often as with one another. Both can be checked without any truth.
"""

import math
from collections.abc import Iterable, Mapping, Set
from functools import cached_property
from itertools import combinations
from statistics import fmean
from typing import NamedTuple

from covey.consensus.credibility import Credibility, VoterRecord

# Two voters are compared once they have shared this many split votes.
_FEWEST_SPLITS = 8
# Agreement counts in full below the first of these strengths of faction, and not above the second.
_HARMLESS, _DECISIVE = 0.03, 0.08
# Voters who never part are copies if the others are this much closer to one another than to them,
_OUTSIDERS_CLOSER = 0.15
# or if they have been confirmed wrong more than once.
_CONFIRMED_ERRORS = 1.5


class _Pair(NamedTuple):
    """How two voters behaved in the split votes that they shared."""

    a: str
    b: str
    shared: int
    only_a_lost: int
    only_b_lost: int
    both_lost: int
    allied: int  # Both backed the runner-up.

    @property
    def parted(self) -> int:
        return self.only_a_lost + self.only_b_lost + self.both_lost - self.allied


class Alignment:
    """What the recent split votes show of the voters in `records`."""

    def __init__(self, credibility: Credibility, records: Mapping[str, VoterRecord]) -> None:
        self._credibility, self._records = credibility, records
        recent = [(voter, *record.recent(credibility.splits)) for voter, record in records.items()]
        seasoned = [each for each in recent if each[1].bit_count() >= _FEWEST_SPLITS]
        self._losses = {v: lost.bit_count() / part.bit_count() for v, part, lost, _ in seasoned}
        self._in_step: list[_Pair] = []
        self._distinct: list[_Pair] = []
        for (a, a_part, a_lost, a_second), (b, b_part, b_lost, b_second) in combinations(
            seasoned, 2
        ):
            if (shared := (a_part & b_part).bit_count()) >= _FEWEST_SPLITS:
                both = (a_lost & b_lost).bit_count()
                only_a = (a_lost & b_part).bit_count() - both
                only_b = (b_lost & a_part).bit_count() - both
                pair = _Pair(a, b, shared, only_a, only_b, both, (a_second & b_second).bit_count())
                (self._distinct if only_a or only_b else self._in_step).append(pair)

    @cached_property
    def independence(self) -> float:
        """How far agreement can be believed: 1 if there is no sign of factions, down to 0."""
        if not self._distinct:
            return 1.0
        usual = fmean(self._losses.values())
        outvoted = {voter for voter, share in self._losses.items() if share > usual}
        faction = max(self._alliances(), self._closeness(outvoted))
        return min(max((_DECISIVE - faction) / (_DECISIVE - _HARMLESS), 0.0), 1.0)

    @cached_property
    def copies(self) -> dict[str, float]:
        """For each voter, how many on the panel share one voter's weight with it.

        Strong voters also rarely part, and are sometimes outvoted together, so it takes further
        evidence to call them copies. If they have only ever won, n of them count as √n voters.
        """
        blocs = {voter: {voter} for voter in self._records}
        lost_with = dict.fromkeys(self._records, 1)
        for pair in self._in_step:
            for voter, other in ((pair.a, pair.b), (pair.b, pair.a)):
                blocs[voter].add(other)
                lost_with[voter] += bool(pair.both_lost)
        isolated = {
            bloc: self._closeness(self._losses.keys() - bloc) > _OUTSIDERS_CLOSER
            for bloc in {frozenset(bloc) for bloc in blocs.values() if len(bloc) > 1}
        }
        return {
            voter: math.sqrt(len(bloc) * lost_with[voter])
            if isolated.get(frozenset(bloc))
            or self._records[voter].confirmed_errors > _CONFIRMED_ERRORS
            else 1.0
            for voter, bloc in blocs.items()
        }

    def _alliances(self) -> float:
        """How much closer voters are to their closest ally than to the verdict.

        It is a share of each voter's defeats, less one standard error, averaged over the panel.
        """
        closest: dict[str, float] = {}
        for a, b, shared, only_a, only_b, both, allied in self._distinct:
            for voter, ally, lost_alone, won_alone in (
                (a, b, only_a, only_b),
                (b, a, only_b, only_a),
            ):
                excess = allied - won_alone - math.sqrt(allied + won_alone)
                if excess > 0:
                    excess -= shared * max(self._shared_bias(voter, ally), 0.0)
                    closest[voter] = max(closest.get(voter, 0.0), excess / (lost_alone + both))
        return math.fsum(closest.values()) / len(self._records)

    def _closeness(self, group: Set[str]) -> float:
        """By what share members of `group` part less often from one another than from the rest.

        It is less one standard error, and 0 if they part more often.
        """
        within = [pair for pair in self._distinct if pair.a in group and pair.b in group]
        across = [pair for pair in self._distinct if (pair.a in group) != (pair.b in group)]
        if not within or not across:
            return 0.0
        shared = sum(pair.shared for pair in within)
        expected = shared * sum(p.parted for p in across) / sum(p.shared for p in across)
        parted: float = sum(pair.parted for pair in within)
        if parted >= expected:
            return 0.0
        for a, b, together, *_ in within:
            parted += together * max(self._shared_bias(a, b) + self._shared_bias(b, a), 0.0) / 2
        return max(1 - parted / expected - 1 / math.sqrt(shared), 0.0)

    def _shared_bias(self, voter: str, other: str) -> float:
        """How much more often `voter` would match `other` than the verdict by chance alone.

        Voters who favour the same option agree without being a faction, and habits cover that.
        """
        theirs, usual = self._leanings[other], self._usual
        excess = sum(
            share * (theirs.get(label, 0.0) - usual.get(label, 0.0))
            for label, share in self._leanings[voter].items()
        )
        # Leanings are counted over all votes, but any difference can only show in the split ones.
        return excess * self._credibility.decisions / self._credibility.splits

    @cached_property
    def _leanings(self) -> dict[str, dict[int, float]]:
        return {voter: _shares(self._records[voter].habits.values()) for voter in self._losses}

    @cached_property
    def _usual(self) -> dict[int, float]:
        return _shares([self._credibility.base_rates])


def _shares(rows: Iterable[Mapping[int, float]]) -> dict[int, float]:
    counts: dict[int, float] = {}
    for row in rows:
        for label, count in row.items():
            counts[label] = counts.get(label, 0.0) + count
    total = sum(counts.values())
    return {label: count / total for label, count in counts.items()}
