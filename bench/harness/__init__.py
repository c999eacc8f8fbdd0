"""What every benchmark shares: timing, scratch fleets, the cost of processes, and results."""

from covey.bench.harness.processes import (
    cpu_seconds,
    family,
    idle_share,
    proportional_mb,
    resident_mb,
    share_of_a_core,
    until_quiet,
)
from covey.bench.harness.results import Row, environment, figure, quantiles_ms
from covey.bench.harness.scratch import (
    free_ports,
    scratch_fleet,
    scratch_folder,
    scratch_server,
    silent,
    spawn_covey,
)
from covey.bench.harness.timing import (
    Operation,
    Sampler,
    compare,
    interleave,
    latencies,
    many,
    percentile,
    rate,
    ratio,
    timed,
)

__all__ = [
    "Operation",
    "Row",
    "Sampler",
    "compare",
    "cpu_seconds",
    "environment",
    "family",
    "figure",
    "free_ports",
    "idle_share",
    "interleave",
    "latencies",
    "many",
    "percentile",
    "proportional_mb",
    "quantiles_ms",
    "rate",
    "ratio",
    "resident_mb",
    "scratch_fleet",
    "scratch_folder",
    "scratch_server",
    "share_of_a_core",
    "silent",
    "spawn_covey",
    "timed",
    "until_quiet",
]
