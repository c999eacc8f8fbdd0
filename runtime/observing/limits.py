"""Checks a fleet against the limits of its server and account, for `covey doctor`."""

from collections.abc import Mapping
from typing import Any

from covey.runtime.bus import jetstream, quotas
from covey.runtime.bus.connection import Connection
from covey.runtime.bus.quotas import Quotas
from covey.runtime.membership.node import Node
from covey.runtime.observability import storage
from covey.runtime.observing.findings import NEARLY_FULL, Finding
from covey.runtime.storage import budgets


async def of_account(connection: Connection) -> list[Finding]:
    return [judge_streams(await jetstream.quotas(connection, patience=2))]


async def of_fleet(node: Node) -> list[Finding]:
    fleet, streams = node.subjects.fleet, await storage.streams(node)
    account = await jetstream.quotas(node.connection, patience=2)
    return [
        judge_consumers(fleet, streams, account),
        judge_sizes(fleet, streams, node.registry.view.tasks),
        judge_pulls(fleet, await _max_batch(node)),
    ]


def judge_streams(account: Quotas) -> Finding:
    check, remedy = "stream limit", quotas.REMEDIES[quotas.TOO_MANY_STREAMS]
    if not account.streams:
        return Finding(check, "ok", "none")
    found = f"the account has {account.used_streams} of {account.streams} streams"
    if account.used_streams >= account.streams:
        return Finding(check, "failure", f"{found}, so no new store can be made", remedy)
    if account.streams < quotas.FLEET_STREAMS or (
        account.used_streams > NEARLY_FULL * account.streams
    ):
        found += f", and a fleet that uses every feature needs {quotas.FLEET_STREAMS}"
        return Finding(check, "warning", found, remedy)
    return Finding(check, "ok", found)


def judge_consumers(fleet: str, streams: Mapping[str, Any], account: Quotas) -> Finding:
    check, remedy = f"consumers of {fleet}", quotas.REMEDIES[quotas.TOO_MANY_CONSUMERS]
    loads = []
    for store, stream in streams.items():
        caps = [cap for cap in (stream["config"]["max_consumers"], account.consumers) if cap > 0]
        # A stream that names no cap may be under the server's default one.
        used, cap = stream["state"]["consumer_count"], min(caps, default=1000)
        loads.append((used / cap, f"{store} has {used:,} of {cap:,} consumers"))
    load, found = max(loads, default=(0, ""))
    if load > NEARLY_FULL:
        return Finding(check, "failure" if load >= 1 else "warning", found, remedy)
    return Finding(check, "ok", "no store is near its limit")


def judge_sizes(
    fleet: str, streams: Mapping[str, Any], settings: budgets.BudgetSettings
) -> Finding:
    check = f"max_bytes of {fleet}"
    caps = {store: cap for store, s in streams.items() if (cap := budgets.refused_at(s))}
    for store, cap in caps.items():
        if (used := streams[store]["state"]["bytes"]) > NEARLY_FULL * cap:
            remedy = quotas.more_bytes(streams[store]["config"]["name"])
            return Finding(check, "warning", f"{store} holds {used:,} of {cap:,} bytes", remedy)
    for kind, room in budgets.StorageUsage.of(streams).caps.items():
        if kind and room < (budget := settings.budget(kind)):
            found = f"{kind} may take {budget:,} bytes, but a stream of theirs only {room:,}"
            command = f"covey tasks configure --budget {kind}={room // 2}"
            return Finding(check, "warning", found, f"Run `{command}`, so that results have room.")
    return Finding(check, "ok", "no store is near its own" if caps else "none refuses writes")


def judge_pulls(fleet: str, max_batch: int) -> Finding:
    check = f"pulls of {fleet}"
    if 0 < max_batch < 100:
        found = f"the server gives only {max_batch} messages for each request, so scans are slow"
        return Finding(check, "warning", found, "Raise `max_request_batch` to 100 or more.")
    return Finding(check, "ok", f"of up to {max_batch:,} messages" if max_batch else "not limited")


async def _max_batch(node: Node) -> int:
    """A server tells its `max_request_batch` only in the settings of a new consumer."""
    stream = node.subjects.stream("view")
    config = {"ack_policy": "none", "mem_storage": True, "num_replicas": 1}
    made = await jetstream.create_consumer(node.connection, stream, config)
    await jetstream.api(node.connection, f"CONSUMER.DELETE.{stream}.{made['name']}")
    return int(made["config"].get("max_batch", 0))
