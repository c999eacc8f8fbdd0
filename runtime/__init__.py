"""Agents, fleets and the launcher."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from covey.runtime.bus.access import Access
    from covey.runtime.calls.gathered import Gathered, MemberLost
    from covey.runtime.client.blocking import BlockingFleet
    from covey.runtime.client.fleet import Fleet
    from covey.runtime.connecting import connect
    from covey.runtime.core.counters import Metric
    from covey.runtime.durable.actors.client import ActorSnapshot, ActorSummary
    from covey.runtime.durable.errors import (
        TaskCancelled,
        TaskIdInUse,
        UnknownSchedule,
        UnknownTask,
    )
    from covey.runtime.durable.handles import Batch, Task
    from covey.runtime.durable.schedule_records import ScheduleStatus
    from covey.runtime.durable.status import QueueStatus, TaskStatus
    from covey.runtime.durable.timetable import ScheduleConfig
    from covey.runtime.launcher.config import FleetConfig, RoleConfig
    from covey.runtime.launcher.launch import launch
    from covey.runtime.launcher.scaling_policy import ReplicaRange
    from covey.runtime.storage.events import FleetEvent
    from covey.runtime.storage.store import Entry, Store
    from covey.runtime.worker.agent import Agent, relay
    from covey.runtime.worker.context import Context

# Each name is imported when it is first used, so that a graph which only needs `core.bridge` does
# not load the bus.
_MODULES = {
    "Access": "bus.access",
    "ActorSnapshot": "durable.actors.client",
    "ActorSummary": "durable.actors.client",
    "Agent": "worker.agent",
    "Batch": "durable.handles",
    "BlockingFleet": "client.blocking",
    "Context": "worker.context",
    "Entry": "storage.store",
    "FleetEvent": "storage.events",
    "Fleet": "client.fleet",
    "FleetConfig": "launcher.config",
    "Gathered": "calls.gathered",
    "MemberLost": "calls.gathered",
    "Metric": "core.counters",
    "QueueStatus": "durable.status",
    "ReplicaRange": "launcher.scaling_policy",
    "RoleConfig": "launcher.config",
    "ScheduleConfig": "durable.timetable",
    "ScheduleStatus": "durable.schedule_records",
    "Store": "storage.store",
    "Task": "durable.handles",
    "TaskCancelled": "durable.errors",
    "TaskIdInUse": "durable.errors",
    "TaskStatus": "durable.status",
    "UnknownSchedule": "durable.errors",
    "UnknownTask": "durable.errors",
    "connect": "connecting",
    "launch": "launcher.launch",
    "relay": "worker.agent",
}

if not TYPE_CHECKING:  # A type checker would otherwise accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


__all__ = [
    "Access",
    "ActorSnapshot",
    "ActorSummary",
    "Agent",
    "Batch",
    "BlockingFleet",
    "Context",
    "Entry",
    "Fleet",
    "FleetConfig",
    "FleetEvent",
    "Gathered",
    "MemberLost",
    "Metric",
    "QueueStatus",
    "ReplicaRange",
    "RoleConfig",
    "ScheduleConfig",
    "ScheduleStatus",
    "Store",
    "Task",
    "TaskCancelled",
    "TaskIdInUse",
    "TaskStatus",
    "UnknownSchedule",
    "UnknownTask",
    "connect",
    "launch",
    "relay",
]
