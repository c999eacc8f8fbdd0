"""Finds a nats-server, or fetches one from the operating system's signed archive."""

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

_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
# Debian 12's own server is too old, and Debian 13's runs on it.
_SUITE = "trixie"
_INSTALL = (
    "Install NATS 2.10 or newer (`brew install nats-server`, or "
    "`conda install -c conda-forge nats-server`), or set COVEY_NATS_SERVER to its path."
)


def find_server() -> str:
    if chosen := os.environ.get("COVEY_NATS_SERVER"):
        if problem := _unfit(chosen):
            raise LaunchError(f"COVEY_NATS_SERVER is {chosen}, which {problem}. {_INSTALL}")
        return chosen
    if (on_path := shutil.which("nats-server")) and not _unfit(on_path):
        return on_path
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "covey"
    cached = cache / "nats-server"
    if not cached.exists():
        if os.environ.get("COVEY_NO_DOWNLOAD") or not (
            _KEYRING.exists() and shutil.which("apt-get")
        ):
            found = f"{on_path} {_unfit(on_path)}" if on_path else "There is no nats-server on PATH"
            raise LaunchError(f"{found}. {_INSTALL}")
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not cached.exists():
                _fetch(cached)
    return str(cached)


def _unfit(server: str) -> str:
    try:
        printed = subprocess.run([server, "--version"], capture_output=True, text=True).stdout
    except OSError as error:
        return f"cannot be run ({error.strerror})"
    if not (version := re.search(r"(\d+)\.(\d+)\.\d+", printed)):
        return "is not a NATS server"
    return "" if (int(version[1]), int(version[2])) >= OLDEST_SERVER else f"is only {version[0]}"


def _fetch(destination: Path) -> None:
    """apt does the download and checks the signature, in a private folder and without root."""
    print(
        f"covey: fetching nats-server from Debian's signed archive into {destination.parent}, "
        "once. COVEY_NO_DOWNLOAD=1 forbids this.",
        file=sys.stderr,
    )
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:

        def run(*command: str) -> str:
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
            if done.returncode:
                raise LaunchError(f"Fetching nats-server failed: {done.stderr.strip()}\n{_INSTALL}")
            return done.stdout

        folder = Path(scratch)
        mirrors = run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
        mirror = next((uri for uri in mirrors.split() if uri.endswith("/debian/")), None)
        if mirror is None:
            raise LaunchError(f"apt has no Debian mirror to fetch nats-server from. {_INSTALL}")
        (folder / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {mirror} {_SUITE} main\n")
        (folder / "lists" / "partial").mkdir(parents=True)
        private = [
            f"-oDir::Etc::SourceList={folder}/sources.list",
            "-oDir::Etc::SourceParts=-",
            f"-oDir::State::Lists={folder}/lists",
            f"-oDir::Cache={folder}",
            "-oAcquire::Languages=none",
        ]
        run("apt-get", *private, "update")
        run("apt-get", *private, "download", "nats-server")
        run("dpkg", "-x", str(next(folder.glob("nats-server*.deb"))), "unpacked")
        server = next(folder.glob("unpacked/usr/*bin/nats-server"))
        if problem := _unfit(str(server)):
            raise LaunchError(f"Debian's nats-server {problem}. {_INSTALL}")
        server.replace(destination)
