"""The topology lab: which topology suits a workload. These names are for writing your own."""

from covey.bench.lab.plans import Broadcast, Call, Gather, Plan
from covey.bench.lab.trial import Trial
from covey.bench.lab.workload import Seat, Workload, everyone

__all__ = ["Broadcast", "Call", "Gather", "Plan", "Seat", "Trial", "Workload", "everyone"]
