"""Agents, fleets and the launcher."""

from covey.runtime.bus.access import Access
from covey.runtime.calls.gathered import Gathered, MemberLost
from covey.runtime.client.blocking import BlockingFleet
from covey.runtime.client.fleet import Fleet
from covey.runtime.connecting import connect
from covey.runtime.core.counters import Metric
from covey.runtime.durable.errors import TaskCancelled, TaskIdInUse, UnknownTask
from covey.runtime.durable.handles import Batch, Task
from covey.runtime.durable.status import QueueStatus, TaskStatus
from covey.runtime.launcher.config import FleetConfig, RoleConfig
from covey.runtime.launcher.launch import launch
from covey.runtime.storage.events import Event
from covey.runtime.storage.store import Entry, Store
from covey.runtime.worker.agent import Agent, relay
from covey.runtime.worker.context import Context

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
