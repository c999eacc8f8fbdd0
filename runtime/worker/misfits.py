"""Finds the work, stored or about to be, that an agent's code could not take."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from covey.protocol import CallTimeout, ConfigError, decode, encode
from covey.protocol.cells import typed_cells
from covey.protocol.signatures import Signature, json_schema
from covey.runtime.client.fleet import Fleet
from covey.runtime.core.job import HandlerSpec
from covey.runtime.durable.actors.books import read_books
from covey.runtime.durable.actors.turn import StateCodec
from covey.runtime.durable.finding import TaskFinder
from covey.runtime.durable.records import Blob, WorkRecord
from covey.runtime.durable.status import Filter

_DESCRIBE_WITHIN = 5.0


class Misfit(NamedTuple):
    kind: str  # For example, "queued task".
    id: str
    problem: str


# It is given the fleet and the role, and only reads.
MisfitFinder = Callable[[Fleet, str], AsyncIterator[Misfit]]


def first_misfit(handlers: Mapping[str, HandlerSpec], question: Any) -> tuple[int, str] | None:
    """Answers `Tasks.misfit`: the first of some payloads that a method would refuse, and why."""
    method, payloads, cells = question
    kind = handlers[method].payload_type if method in handlers else None
    for index, payload in enumerate(payloads if kind else ()):
        try:
            if payload:
                (typed_cells if cells else decode)(payload.encode(), kind)
        except Exception as error:  # A model's own validators may raise anything.
            return index, str(error)
    return None


async def task_misfits(
    handlers: Mapping[str, HandlerSpec], fleet: Fleet, role: str
) -> AsyncIterator[Misfit]:
    """The role's unfinished tasks whose method is gone, or whose payload no longer fits."""
    if role not in fleet.view.tasks.queues:
        return
    storage, running = fleet.tasks.storage, await _running_signatures(fleet, role)
    checks = {name: _PayloadCheck(h, running.get(name)) for name, h in handlers.items()}
    await storage.open()
    # Tickets lead to the pages of all unfinished tasks, whatever their state.
    async for _, records in TaskFinder(storage).candidates(Filter(role=role, state="queued")):
        tasks = {key: r for key, r in records.items() if r.role == role and not r.finished}
        large = {key: r.payload for key, r in tasks.items() if isinstance(r.payload, Blob)}
        loaded = dict(
            zip(large, await asyncio.gather(*map(storage.load, large.values())), strict=True)
        )
        for key, task in tasks.items():
            payload = loaded[key] if isinstance(task.payload, Blob) else task.payload
            if task.method not in checks:
                yield Misfit("queued task", task.id or key, f"the method {task.method!r} is gone.")
            elif payload and (problem := checks[task.method].problem(task, payload)):
                yield Misfit("queued task", task.id or key, problem)


async def actor_misfits(
    kind: Any, handlers: Mapping[str, HandlerSpec], fleet: Fleet, role: str
) -> AsyncIterator[Misfit]:
    """The role's actors whose state no longer fits its class, or whose timer cannot be fired."""
    if role not in fleet.actors.roles():
        return
    codec, storage = StateCodec(role, kind), fleet.actors.storage
    await storage.open()
    seen = set()  # An actor that commits meanwhile comes again.
    async with contextlib.aclosing(storage.heads(role)) as heads:
        async for entry in heads:
            if entry.key in seen:
                continue
            seen.add(entry.key)
            stored = await storage.whole(role, entry)
            try:
                codec.load(stored.head.key, stored.state)
                for timer in read_books(stored.books).timers.values():
                    if timer.method not in handlers:
                        raise ConfigError(f"a timer calls {timer.method!r}, which is gone.")
                    handlers[timer.method].bind(Raw(timer.payload), None)
            except Exception as error:  # A model's own validators may raise anything.
                yield Misfit(
                    "actor", stored.head.key, str(error).partition("loaded: ")[2] or str(error)
                )


class _PayloadCheck:
    """A payload may hold fields that its type lacks, which are dropped when it is read.

    Such a field is a loss only if the code that is running now would have read it.
    """

    def __init__(self, handler: HandlerSpec, running: Signature | None) -> None:
        self._handler = handler
        self._gone = set(_field_names(running.takes_schema if running else None))
        if self._gone and handler.payload_type is not None:
            self._gone -= set(_field_names(json_schema(handler.payload_type)))

    def problem(self, task: WorkRecord, payload: bytes) -> str:
        kind = self._handler.payload_type
        try:
            typed = typed_cells(payload, kind) if task.options.cells else payload
            call: Any = self._handler.bind(Raw(typed), None)
        except Exception as error:  # A model's own validators may raise anything.
            return f"{task.method} refuses the payload. {error}"
        if self._gone and (lost := self._gone.intersection(_keys(msgspec.json.decode(payload)))):
            # A type such as `dict` names no fields, and yet keeps them all.
            kept = encode([call.args, list(call.keywords.values())])
            if lost := lost.difference(_keys(msgspec.json.decode(kept))):
                return f"{task.method} no longer has the payload field {min(lost)!r}."
        return ""


async def _running_signatures(fleet: Fleet, role: str) -> dict[str, Signature]:
    if any(member.state == "ready" for member in fleet.members(role)):
        with contextlib.suppress(CallTimeout):
            return await fleet.describe(role, timeout=_DESCRIBE_WITHIN)
    return {}


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    """Every object in a JSON value, at any depth."""
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _objects(item)


def _keys(value: Any) -> Iterator[str]:
    return (key for found in _objects(value) for key in found)


def _field_names(schema: Any) -> Iterator[str]:
    objects = (found for found in _objects(schema) if found.get("type") == "object")
    return (name for found in objects for name in found.get("properties", ()))
