"""What requests to models have used."""

from collections.abc import Iterable, Mapping

from msgspec import Struct


class Usage(Struct, frozen=True):
    """How many `requests` were sent to models, and their `input_tokens` and `output_tokens`.

    Their `cost` is in US dollars, or None if the price of any of them is unknown.
    """

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None

    @property
    def tokens(self) -> int:
        """The input and output tokens together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            total_cost([self, other]),
        )


def total_cost(usages: Iterable[Usage]) -> float | None:
    costs = [usage.cost for usage in usages if usage.requests or usage.cost]
    return None if None in costs else round(sum(cost or 0.0 for cost in costs), 12)


def combined(first: Mapping[str, Usage], second: Mapping[str, Usage]) -> dict[str, Usage]:
    return {**first, **{agent: first.get(agent, Usage()) + more for agent, more in second.items()}}
