"""Examines a NATS server and a fleet on it, and says what to change."""

import asyncio
import json
import os
import re
import urllib.request
from collections.abc import Iterator, Mapping
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from covey.protocol import BusError, ConfigError, CoveyError, suggest
from covey.runtime.bus import jetstream
from covey.runtime.bus.access import Access
from covey.runtime.bus.connection import Connection
from covey.runtime.client.home import Home
from covey.runtime.connecting import locate
from covey.runtime.launcher import disk
from covey.runtime.membership.joining import open_node, outsider_id
from covey.runtime.membership.registry import fleet_names
from covey.runtime.observability import storage
from covey.runtime.observing import limits
from covey.runtime.observing.findings import NEARLY_FULL, Finding
from covey.runtime.storage import budgets

_LITTLE_FREE = 100 << 20
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")
_SYNC = "Put `sync_interval: always` in the `jetstream` block of every server's configuration."


async def examine(
    url: str | Access | None, fleet: str | None, monitor: str | None = None
) -> list[Finding]:
    """`monitor` is the URL of the server's monitoring port, which alone shows its sync setting."""
    findings: list[Finding] = []
    if home := _private_home(url):
        findings.append(await asyncio.to_thread(judge_disk, home.path))
    check = "connection"
    try:
        access, fleet = locate(url, fleet)
        async with Connection.opened(access, outsider_id("doctor")) as connection:
            findings.append(Finding(check, "ok", f"joined {access!r}"))
            findings += judge_server(connection.server_info, access)
            check = "jetstream"
            fleets = await fleet_names(connection)
            account = await jetstream.api(connection, "INFO", patience=2)
            findings.append(Finding(check, "ok", f"on, with {account['streams']} streams"))
            findings += await limits.of_account(connection)
            check = "sync"
            findings.append(judge_sync(await _jetstream_settings(home, monitor)))
            check = "fleet"
            if fleet and fleet not in fleets:
                raise ConfigError(f"There is no fleet {fleet!r}. {suggest(fleet, fleets)}")
            for name in [fleet] if fleet else fleets:
                async with open_node(access, name, outsider_id("doctor")) as node:
                    streams, wanted = await storage.streams(node), connection.copies
                    findings.append(judge_copies(name, streams, wanted=wanted))
                    findings += judge_room(name, await storage.usage(node))
                    findings += await limits.of_fleet(node)
    except CoveyError as error:
        findings.append(_failure(check, error))
    return findings


def _failure(check: str, error: CoveyError) -> Finding:
    found, _, remedy = str(error).rpartition(". ")
    return Finding(check, "failure", found or remedy, found and remedy)


def _private_home(url: str | Access | None) -> Home | None:
    """This folder's home, if its private server is the one to examine. It need not be up."""
    home = Home.nearest(Path.cwd())
    if not home or not os.path.lexists(home.path):
        return None
    url = url.url if isinstance(url, Access) else url or os.environ.get("COVEY_URL")
    address = home.last_address()
    ours = (address.access.url, address.access.secret_url) if address else ()
    return home if not url or url in ours else None


def judge_disk(folder: Path) -> Finding:
    try:
        free = disk.check(folder)
    except CoveyError as error:
        return _failure("disk", error)
    found = f"{free >> 20:,} MiB free for {folder}"
    if free < _LITTLE_FREE:
        return Finding("disk", "warning", found, "Free some space before the disk fills.")
    return Finding("disk", "ok", found)


def judge_server(info: Mapping[str, Any], access: Access) -> Iterator[Finding]:
    """Check the INFO message that a server sends to each new client."""
    yield Finding("version", "ok", f"NATS {info['version']}")  # An older one cannot be joined.

    if info.get("auth_required"):
        yield Finding("credentials", "ok", "required, and accepted")
    else:
        yield Finding(
            "credentials",
            "warning" if _LOOPBACK.fullmatch(info["host"]) else "failure",
            f"anyone who reaches {info['host']}:{info['port']} can run work and read results",
            "Add an `authorization` block to the server, and set COVEY_USER and COVEY_PASSWORD.",
        )

    hosts = [urlsplit(url).hostname or "" for url in access.url.split(",")]
    if info.get("tls_required") or (info.get("tls_available") and "tls://" in access.url):
        yield Finding("encryption", "ok", "TLS")
    elif all(map(_LOOPBACK.fullmatch, hosts)):
        yield Finding("encryption", "ok", "not needed on loopback")
    else:
        remedy = "Add a `tls` block to the server, and use tls:// URLs and COVEY_TLS_CA."
        yield Finding(
            "encryption", "warning", "secrets and work cross the network in clear", remedy
        )


def judge_sync(settings: Mapping[str, Any] | None) -> Finding:
    if settings is None:
        found = "unknown: NATS tells only its monitoring port, and by default syncs every 2 minutes"
        return Finding("sync", "warning", found, f"{_SYNC} Check with --monitor http://HOST:8222.")
    if settings.get("sync_always") or settings.get("sync_interval") == "always":
        return Finding("sync", "ok", "every write is on disk before it is acknowledged")
    return Finding("sync", "failure", "a power cut can lose acknowledged writes", _SYNC)


def judge_copies(fleet: str, streams: Mapping[str, Any], *, wanted: int) -> Finding:
    check = f"copies of {fleet}"
    for store, stream in streams.items():
        config, group = stream["config"], stream.get("cluster", {})
        if config["storage"] != "file":
            remedy = "Back the fleet up, and restore it into streams with file storage."
            return Finding(check, "failure", f"{store} is kept in memory only", remedy)
        if config["num_replicas"] < wanted:
            found = f"{store} has {config['num_replicas']} of {wanted} copies"
            remedy = f"Run `nats stream edit '{config['name']}' --replicas {wanted}`."
            return Finding(check, "warning", found, remedy)
        if lost := [copy["name"] for copy in group.get("replicas", ()) if copy.get("offline")]:
            found = f"the copy of {store} on {', '.join(lost)} is offline"
            return Finding(check, "warning", found, "Start that server again.")
    found = (
        "one, so the server's disk is all there is" if wanted == 1 else f"{wanted} of each store"
    )
    return Finding(check, "ok", found)


def judge_room(fleet: str, usage: storage.Usage) -> list[Finding]:
    check = f"storage of {fleet}"
    return [
        Finding(
            check, "warning", f"{store} holds {used:,} of {limit:,} bytes", budgets.remedy(store)
        )
        for store, (used, limit) in usage.items()
        if limit and used > NEARLY_FULL * limit
    ] or [Finding(check, "ok", "no store is near its limit")]


async def _jetstream_settings(home: Home | None, monitor: str | None) -> Mapping[str, Any] | None:
    if monitor:
        return await asyncio.to_thread(_monitored_settings, monitor)
    return json.loads((home.path / "nats.conf").read_bytes())["jetstream"] if home else None


def _monitored_settings(monitor: str) -> Mapping[str, Any]:
    base = monitor if monitor.lower().startswith(("http://", "https://")) else f"http://{monitor}"
    try:
        with urllib.request.urlopen(f"{base.rstrip('/')}/jsz", timeout=5) as reply:
            settings: dict[str, Any] = json.load(reply)["config"]
    except (OSError, ValueError, LookupError, HTTPException) as error:
        raise BusError(
            f"{monitor} is not a NATS monitoring port ({error}). "
            "Give the address in the server's `http` setting."
        ) from None
    return settings
