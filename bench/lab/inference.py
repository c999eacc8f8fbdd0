"""Confidence intervals. Times are skewed and compared by ratio, so all of this is on logarithms."""

import math
from collections.abc import Sequence
from statistics import fmean, variance
from typing import NamedTuple

from scipy.special import stdtrit

CONFIDENCE = 0.95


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


def _squared_error(values: Sequence[float]) -> float:
    return variance(values) / len(values) if len(values) > 1 else math.inf


def _around(mean: float, squared_error: float, freedom: float, comparisons: int) -> Interval:
    critical = float(stdtrit(max(freedom, 1), 1 - (1 - CONFIDENCE) / 2 / comparisons))
    margin = critical * math.sqrt(squared_error)
    high = math.exp(mean + margin) if margin < 100 else math.inf
    return Interval(math.exp(mean), math.exp(mean - margin), high)
