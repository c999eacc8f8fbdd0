"""Agents, fleets and the launcher."""

from covey.runtime.agent import Agent, relay
from covey.runtime.blocking import BlockingFleet
from covey.runtime.bus.access import Access
from covey.runtime.bus.store import Entry, Store
from covey.runtime.calls.gathered import Gathered, MemberLost
from covey.runtime.context import Context
from covey.runtime.events import Event
from covey.runtime.fleet import Fleet
from covey.runtime.joining import connect
from covey.runtime.launching.config import FleetConfig, RoleConfig
from covey.runtime.launching.launch import launch
from covey.runtime.stats import Metric
from covey.runtime.tasks.errors import TaskCancelled, TaskIdInUse, UnknownTask
from covey.runtime.tasks.handles import Batch, Task
from covey.runtime.tasks.status import QueueStatus, TaskStatus

__all__ = [
    "Access",
    "Agent",
    "Batch",
    "BlockingFleet",
    "Context",
    "Entry",
    "Event",
    "Fleet",
    "FleetConfig",
    "Gathered",
    "MemberLost",
    "Metric",
    "QueueStatus",
    "RoleConfig",
    "Store",
    "Task",
    "TaskCancelled",
    "TaskIdInUse",
    "TaskStatus",
    "UnknownTask",
    "connect",
    "launch",
    "relay",
]
