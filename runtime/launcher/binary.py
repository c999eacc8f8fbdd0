"""Finds a nats-server that is new enough, and has one fetched if there is none."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from covey.protocol import LaunchError
from covey.runtime.bus.connection import OLDEST_SERVER

_INSTALL = (
    f"Install NATS {OLDEST_SERVER[0]}.{OLDEST_SERVER[1]} or newer (`brew install nats-server`, or "
    "see https://nats.io/download), or set COVEY_NATS_SERVER to its path."
)


def find_server() -> str:
    if chosen := os.environ.get("COVEY_NATS_SERVER"):
        if problem := _why_unusable(chosen):
            raise LaunchError(f"COVEY_NATS_SERVER is {chosen}, which {problem}. {_INSTALL}")
        return chosen
    if (on_path := shutil.which("nats-server")) and not _why_unusable(on_path):
        return on_path
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "covey"
    cached = cache / "nats-server"
    if not _why_unusable(cached):
        return str(cached)
    if os.environ.get("COVEY_NO_DOWNLOAD"):
        seen = on_path or (cached.exists() and cached)
        found = f"{seen} {_why_unusable(seen)}" if seen else "There is no nats-server on PATH"
        raise LaunchError(f"{found}, and COVEY_NO_DOWNLOAD is set. {_INSTALL}")
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if _why_unusable(cached):  # Another process may have fetched it while this one waited.
                _fetch(cached)
    except OSError as error:
        raise LaunchError(
            f"nats-server cannot be saved in {cache}: {error.strerror or error}. {_INSTALL}"
        ) from None
    return str(cached)


def _why_unusable(server: str | Path) -> str:
    """Why this program cannot be the server, or an empty string if it can."""
    try:
        printed = subprocess.run([server, "--version"], capture_output=True).stdout
    except OSError as error:
        return f"cannot be run ({error.strerror})"
    if not (version := re.search(rb"(\d+)\.(\d+)\.\d+", printed)):
        return "is not a NATS server"
    new_enough = (int(version[1]), int(version[2])) >= OLDEST_SERVER
    return "" if new_enough else f"is only {version[0].decode()}"


def _fetch(destination: Path) -> None:
    """Try each source in turn. Only a server that runs here replaces `destination`."""
    from covey.runtime.launcher import downloads

    failures = []
    for source, download in downloads.sources().items():
        print(
            f"covey: fetching nats-server from {source} into {destination.parent}, once. "
            "COVEY_NO_DOWNLOAD=1 forbids this.",
            file=sys.stderr,
        )
        with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
            try:
                server = download(Path(scratch))
                if problem := _why_unusable(server):
                    raise LaunchError(f"its server {problem}")
            except LaunchError as error:
                failures.append(f"Fetching nats-server from {source} failed: {error}.")
            else:
                server.replace(destination)
                return
    raise LaunchError("\n".join([*failures, _INSTALL]))
