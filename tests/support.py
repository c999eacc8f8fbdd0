"""Shared by tests: waiting on conditions, fleets of real processes, and records of events."""

import asyncio
import contextlib
import inspect
import json
import os
import signal
import time
from pathlib import Path

import nats
import psutil
import pytest

from covey.runtime import FleetConfig, RoleConfig, Store
from covey.runtime.storage.writes import InDoubt

FAULTS = pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "freeze"])


def doubt_updates(monkeypatch, *, stored):
    """End every other conditional write as a restart of the server can: with no known outcome."""
    put, doubted = Store.put, set()

    async def doubting(store, key, value, **options):
        if options.get("expect") is None:
            return await put(store, key, value, **options)
        doubted.symmetric_difference_update({(store.name, key)})
        if (store.name, key) not in doubted:
            return await put(store, key, value, **options)
        if stored:
            await put(store, key, value, **options)
        raise InDoubt("The connection was lost.")

    monkeypatch.setattr(Store, "put", doubting)


async def eventually(condition, within=30):
    """Wait until `condition()` is true, and return its value."""
    give_up = time.monotonic() + within
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < give_up, "the condition never held"
        await asyncio.sleep(0.01)


def probes(replicas=1, concurrency=64, **settings):
    """A fleet of tests/probe.py, as real processes."""
    role = RoleConfig(run="tests.probe:probe", replicas=replicas, concurrency=concurrency)
    return FleetConfig(agents={"probe": role}, **settings)


def member(fleet, id):
    return fleet.view.members[id]


def incarnations(fleet):
    return {member.id: (member.state, member.incarnation) for member in fleet.members()}


async def replaced(fleet, old):
    now = lambda: member(fleet, old.id)  # noqa: E731
    await eventually(lambda: now().state == "ready" and now().incarnation != old.incarnation)
    return now()


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Journal:
    """What handlers did, recorded outside covey."""

    def __init__(self, path):
        self.path = str(path)

    def write(self, event, **details):
        with Path(self.path).open("a") as file:
            file.write(json.dumps({"event": event, "pid": os.getpid(), **details}) + "\n")

    def read(self, event):
        path = Path(self.path)
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["event"] == event]

    async def wait(self, event, count=1):
        await eventually(lambda: len(self.read(event)) >= count)
        return self.read(event)


@contextlib.asynccontextmanager
async def observed(fleet):
    """Every routed envelope on the bus, as (from, to, envelope), seen by a bare client."""
    seen = []

    async def note(message):
        *_, receiver, sender = message.subject.split(".")
        if message.data.startswith(b"\0"):  # A large payload follows its envelope.
            lines = [message.data[1:].partition(b"\n")[0]]
        else:
            lines = message.data.splitlines()
        for envelope in map(json.loads, lines):
            if ".role." not in message.subject:
                seen.append((sender, receiver, envelope))
                continue
            for member in envelope["targets"]:
                seen.append((sender, member, envelope | {"receiver": member, "targets": [member]}))

    client = await nats.connect(fleet.url)
    subjects = (f"covey.{fleet.name}.{kind}.>" for kind in ("role", "to"))
    subscriptions = [await client.subscribe(subject, cb=note) for subject in subjects]
    await client.flush()
    await client.flush()
    try:
        yield seen
        for subscription in subscriptions:
            await subscription.drain()
    finally:
        await client.close()


def node_behind(fleet):
    """A fleet's private node, for tests that look at the bus or disturb it."""
    return fleet._node
