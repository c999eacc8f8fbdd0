"""Stored things as JSON values, for readers that do not have the graph."""

from typing import Any

from covey.protocol import decode
from covey.workflows.control import Interrupt
from covey.workflows.graph.schema import ROOT
from covey.workflows.log.records import Paused, StoredTask


def plain(values: dict[str, Any]) -> Any:
    return decode(values[ROOT]) if ROOT in values else {k: decode(v) for k, v in values.items()}


def interrupt_of(pause: Paused) -> Interrupt:
    return Interrupt(decode(pause.value), pause.id, decode(pause.choices))


def stored_names(tasks: list[StoredTask]) -> list[str]:
    return [task if isinstance(task, str) else task.node for task in tasks]


def shown_updates(updates: list[Any]) -> Any:
    return updates if len(updates) > 1 else next(iter(updates), None)
