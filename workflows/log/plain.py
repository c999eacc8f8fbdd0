"""Stored things as JSON values, for readers that do not have the graph."""

from typing import Any

from msgspec import Struct

from covey.protocol import decode
from covey.workflows.control import Interrupt
from covey.workflows.graph.schema import ROOT
from covey.workflows.log.records import Paused, StoredTask
from covey.workflows.log.thread import Thread


class Wait(Struct, frozen=True):
    """What a node waits for.

    Attributes:
        kind: "sleep", "signal", "retry", or "pause" for a question with a time-out.
        node: The node that waits.
        name: The signal's name, or the pause's id.
        until: Its deadline as Unix time, if it has one.
    """

    kind: str
    node: str
    name: str
    until: float | None


def waits_of(thread: Thread) -> list[Wait]:
    timed = [Wait("pause", p.node, p.id, p.until) for p in thread.pauses if p.until is not None]
    return [Wait(w.kind, w.node, w.name, w.until) for w in thread.waits] + timed


def plain(values: dict[str, Any]) -> Any:
    return decode(values[ROOT]) if ROOT in values else {k: decode(v) for k, v in values.items()}


def interrupt_of(pause: Paused) -> Interrupt:
    return Interrupt(decode(pause.value), pause.id, decode(pause.choices))


def stored_names(tasks: list[StoredTask]) -> list[str]:
    return [task if isinstance(task, str) else task.node for task in tasks]


def shown_updates(updates: list[Any]) -> Any:
    return updates if len(updates) > 1 else next(iter(updates), None)
