"""What a response cost, by the role's own price or else by pydantic-ai's table."""

import contextlib
from dataclasses import replace
from decimal import Decimal

from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model
from pydantic_ai.usage import RequestUsage

from covey.agents.llm.options import Endpoint, Price


def cost_of(response: ModelResponse, model: Model, price: Price | None) -> Decimal | None:
    """In US dollars, or None if the price is unknown."""
    usage = response.usage
    if price:
        cached = usage.cache_read_tokens if price.cached_input is not None else 0
        spent = (usage.input_tokens - cached) * price.input + usage.output_tokens * price.output
        return Decimal(str(spent + cached * (price.cached_input or 0))) / 1_000_000
    if usage.cost is not None:  # The provider has said.
        return usage.cost
    # A provider may answer under a dated name that the table lacks.
    for name in dict.fromkeys((response.model_name, model.model_name)):
        with contextlib.suppress(LookupError, ValueError):
            return replace(response, model_name=name).cost().total_price
    return None


def is_priced(model: Model, price: Price | None) -> bool:
    usage = RequestUsage(input_tokens=1, output_tokens=1)
    sample = ModelResponse([], usage=usage, provider_name=model.system, provider_url=model.base_url)
    return cost_of(sample, model, price) is not None


def estimate(endpoint: Endpoint, sent: int, received: int) -> float | None:
    """What a request of so many tokens would cost, without connecting to the provider."""
    if price := endpoint.price:
        return (sent * price.input + received * price.output) / 1_000_000
    provider, _, name = str(endpoint.model).partition(":")
    if name and not endpoint.base_url:
        usage = RequestUsage(input_tokens=sent, output_tokens=received)
        sample = ModelResponse([], usage=usage, model_name=name, provider_name=provider)
        with contextlib.suppress(LookupError, ValueError):
            return float(sample.cost().total_price)
    return None
