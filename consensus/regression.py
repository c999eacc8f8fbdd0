"""Bayesian logistic regression over competing answers, updated one confirmed truth at a time.

An answer's log-odds are `exp(log_scale) * sum(coefficient * feature)`. Each unknown has its own
Gaussian belief, updated by assumed-density filtering, so neither old examples nor a covariance
matrix is kept. The scale is separate so that learning "the votes prove less than they seem" does
not disturb the proportions between voters.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct, field

Features = Mapping[str, float]

# The share of a belief's lost variance that comes back at each update, as voters change.
_DRIFT = 0.003
# A panel that is never wrong would push the scale up for ever.
_LARGEST_LOG_SCALE = 1.0


class Belief(Struct, array_like=True):
    mean: float
    variance: float
    prior_variance: float

    @classmethod
    def around(cls, mean: float, spread: float) -> "Belief":
        return cls(mean, spread**2, spread**2)

    def update(self, slope: float, surprise: float, information: float) -> None:
        step = self.variance * slope
        self.mean += step * surprise
        self.variance -= step * step * information
        self.variance += _DRIFT * (self.prior_variance - self.variance)


class Regression(Struct):
    """A feature missing from `coefficients` starts at zero, give or take `spread`."""

    coefficients: dict[str, Belief]
    spread: float
    log_scale: Belief = field(default_factory=lambda: Belief.around(0.0, 1.0))
    log_likelihood: float = 0.0

    def coefficient(self, feature: str) -> float:
        belief = self.coefficients.get(feature)
        return belief.mean if belief else 0.0

    def score(self, features: Features) -> float:
        known = self.coefficients
        return sum(known[name].mean * value for name, value in features.items() if name in known)

    def update(self, right: Features, wrong: Sequence[Features]) -> None:
        """Learn that the answer with the features `right` beat all of `wrong`."""
        scale = math.exp(self.log_scale.mean)
        scores = [scale * self.score(features) for features in wrong]
        rivals = log_sum_exp(scores)
        margin = scale * self.score(right) - rivals

        slopes = defaultdict(float, {name: scale * value for name, value in right.items()})
        for features, score in zip(wrong, scores, strict=True):
            for name, value in features.items():
                slopes[name] -= scale * value * math.exp(score - rivals)
        if self.spread:
            for name in slopes.keys() - self.coefficients.keys():
                self.coefficients[name] = Belief.around(0.0, self.spread)
        moving = [(self.coefficients[n], s) for n, s in slopes.items() if n in self.coefficients]
        moving.append((self.log_scale, self.score(slopes)))

        # MacKay's approximation: doubt about the coefficients pulls the prediction toward a half.
        doubt = sum(belief.variance * slope**2 for belief, slope in moving)
        damping = 1 / math.sqrt(1 + math.pi * doubt / 8)
        log_chance = -log_sum_exp([0.0, -damping * margin])
        chance = math.exp(log_chance)
        for belief, slope in moving:
            belief.update(slope, damping * (1 - chance), damping**2 * chance * (1 - chance))
        self.log_scale.mean = min(self.log_scale.mean, _LARGEST_LOG_SCALE)
        self.log_likelihood += log_chance


def log_sum_exp(values: list[float]) -> float:
    top = max(values)
    return top + math.log(sum(math.exp(value - top) for value in values))
