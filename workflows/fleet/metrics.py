"""What workflows count, in the process that drives them."""

from collections.abc import Sequence
from typing import get_args

from covey.runtime import Metric
from covey.runtime.core.counters import Stats
from covey.workflows.log.records import (
    Adopted,
    Ended,
    Ending,
    Record,
    ResultRecord,
    Signalled,
    StepRecord,
    TimedOut,
    Waited,
)

RUNS = Metric.counter(
    "workflow_runs", "Runs that ended, by how.", "status", values=get_args(Ending)
)
ADOPTIONS = Metric.counter("workflow_adoptions", "Runs taken over from a lost driver.")
STEPS = Metric.counter("workflow_steps", "Checkpoints stored.")
WAITS = Metric.counter(
    "workflow_waits",
    "Waits begun: sleep, signal or retry.",
    "kind",
    values=("sleep", "signal", "retry"),
)
DEADLINES = Metric.counter("workflow_deadlines", "Waits and pauses that reached their deadline.")
SIGNALS = Metric.counter("workflow_signals", "Signals stored.")
NODE_SECONDS = Metric.histogram(
    "workflow_node_seconds", "How long nodes took, retries included.", "node"
)


def count(stats: Stats, records: Sequence[Record]) -> None:
    """Only what was stored counts, so a driver that was replaced adds nothing."""
    for record in records:
        match record:
            case ResultRecord():
                stats.observe(NODE_SECONDS, record.node, value=record.duration)
            case StepRecord():
                stats.add(STEPS)
            case Ended():
                stats.add(RUNS, record.status)
            case Adopted(takeover=True):
                stats.add(ADOPTIONS)
            case Waited():
                stats.add(WAITS, record.kind)
            case TimedOut():
                stats.add(DEADLINES)
            case Signalled():
                stats.add(SIGNALS)
