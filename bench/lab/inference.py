"""Confidence intervals. Times are skewed and compared by ratio, so theirs are on logarithms."""

import math
from collections.abc import Sequence
from statistics import fmean, variance
from typing import NamedTuple

from scipy.special import ndtri, stdtrit

CONFIDENCE = 0.95
POWER = 0.8
_MOST_SAMPLES = 1_000_000


class Interval(NamedTuple):
    """An estimate with its confidence interval, which from a single repeat is 0 to infinity."""

    value: float
    low: float
    high: float

    def excludes(self, value: float) -> bool:
        return not self.low <= value <= self.high


def geometric_mean(samples: Sequence[float], comparisons: int = 1) -> Interval:
    """Student's interval, widened (Bonferroni) if it is one of several `comparisons`."""
    logs = [math.log(sample) for sample in samples]
    return _around(fmean(logs), _squared_error(logs), len(logs) - 1, comparisons)


def paired_ratio(a: Sequence[float], b: Sequence[float], comparisons: int = 1) -> Interval:
    """a / b, where the two were interleaved, so that a slow spell of the machine cancels out."""
    return geometric_mean([x / y for x, y in zip(a, b, strict=True)], comparisons)


def unpaired_ratio(a: Sequence[float], b: Sequence[float], comparisons: int = 1) -> Interval:
    """a / b from separate runs, by Welch's interval."""
    logs = [[math.log(sample) for sample in samples] for samples in (a, b)]
    errors = [_squared_error(each) for each in logs]
    freedom = 1.0
    if 0 < sum(errors) < math.inf:
        freedom = sum(errors) ** 2 / (errors[0] ** 2 / (len(a) - 1) + errors[1] ** 2 / (len(b) - 1))
    return _around(fmean(logs[0]) - fmean(logs[1]), sum(errors), freedom, comparisons)


def arithmetic_mean(samples: Sequence[float]) -> Interval:
    """Student's interval."""
    margin = _critical(len(samples) - 1, 1) * math.sqrt(_squared_error(samples))
    return Interval(fmean(samples), fmean(samples) - margin, fmean(samples) + margin)


def proportion(marks: Sequence[bool]) -> Interval:
    """Wilson's interval."""
    count, share, z = len(marks), fmean(marks), _critical(math.inf, 1)
    centre = (share * count + z**2 / 2) / (count + z**2)
    margin = z * math.sqrt(count * share * (1 - share) + z**2 / 4) / (count + z**2)
    return Interval(share, min(max(centre - margin, 0), share), max(min(centre + margin, 1), share))


def paired_difference(a: Sequence[bool], b: Sequence[bool], comparisons: int = 1) -> Interval:
    """The share of `a` less that of `b` on the same items, by Bonett and Price's interval.

    Unlike Student's, it has a width even if the two never differ.
    """
    pairs, count = list(zip(a, b, strict=True)), len(a) + 2
    won, lost = ((pairs.count(pair) + 1) / count for pair in ((True, False), (False, True)))
    spread = math.sqrt((won + lost - (won - lost) ** 2) / count)
    margin = _critical(math.inf, comparisons) * spread
    return Interval(fmean(a) - fmean(b), max(won - lost - margin, -1), min(won - lost + margin, 1))


def samples_to_settle(differences: Sequence[float], comparisons: int = 1) -> int | None:
    """How many paired samples would show a difference of this size and spread, four times in five.

    It is None if there is next to no difference to show.
    """
    count, size = len(differences), abs(fmean(differences))
    if count < 2:
        return None
    spread = math.sqrt(variance(differences))
    while count < _MOST_SAMPLES:
        count += 1 + count // 20
        if (_critical(count - 1, comparisons) + ndtri(POWER)) * spread < size * math.sqrt(count):
            return count
    return None


def _critical(freedom: float, comparisons: int) -> float:
    level = 1 - (1 - CONFIDENCE) / 2 / comparisons
    return float(ndtri(level) if freedom == math.inf else stdtrit(max(freedom, 1), level))


def _squared_error(values: Sequence[float]) -> float:
    return variance(values) / len(values) if len(values) > 1 else math.inf


def _around(mean: float, squared_error: float, freedom: float, comparisons: int) -> Interval:
    margin = _critical(freedom, comparisons) * math.sqrt(squared_error)
    high = math.exp(mean + margin) if margin < 100 else math.inf
    return Interval(math.exp(mean), math.exp(mean - margin), high)
