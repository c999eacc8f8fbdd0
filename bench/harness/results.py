"""What a benchmark returns: rows, which `covey bench` prints as a table or as JSON."""

import os
import platform
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from covey.bench.harness.timing import percentile

# Values by the name of their column.
Row = dict[str, Any]


def figure(name: str, value: float, unit: str) -> Row:
    """A row for a table of unlike figures."""
    return {"name": name, "value": value, "unit": unit}


def quantiles_ms(seconds: Sequence[float], *percents: int) -> Row:
    return {f"p{percent}_ms": 1000 * percentile(seconds, percent / 100) for percent in percents}


def environment(*packages: str) -> dict[str, str]:
    """What a figure was measured on."""
    return {
        "platform": platform.platform(),
        "cores": str(os.cpu_count()),
        "python": platform.python_version(),
        **{package: version(package) for package in ("covey", "nats-py", *packages)},
    }
