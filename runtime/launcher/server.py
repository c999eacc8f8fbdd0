"""The private NATS server: loopback only, behind a token, syncing every write."""

import asyncio
import contextlib
import itertools
import json
import re
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import anyio

from covey.protocol import LaunchError
from covey.runtime.bus.access import Access
from covey.runtime.client.home import Home
from covey.runtime.core.durations import backoff
from covey.runtime.launcher import disk
from covey.runtime.launcher.binary import find_server
from covey.runtime.launcher.children import Child, ProcessGroup, describe_exit

_ANY_PORT = -1
# After logging one of these, the server refuses writes until it is restarted.
_WRITE_FAILED = re.compile(r"\[ERR\].*(critical write error|will be DISABLED)", re.IGNORECASE)
# The last is logged once for each stream that an upgrade lets have expiring messages.
_HARMLESS = re.compile(r"\[INF\]|Plaintext passwords|TTL state is outdated")
_DISK_CHECK_EVERY = 1.0


class PrivateServer:
    """`settings` replace top-level keys of the server's configuration."""

    def __init__(
        self,
        home: Home,
        group: ProcessGroup,
        say: Callable[[str], None],
        *,
        sync: bool = True,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self._home, self._group, self._say, self._sync = home, group, say, sync
        self._settings = settings or {}
        self.ports: dict[str, int] = {}  # The keys are "nats", "cluster" and "monitoring".
        # The last run's address is kept if possible, so that whoever had joined finds it again.
        last = home.last_address()
        self._port = (last and urlsplit(last.access.url).port) or _ANY_PORT
        self._token = last.access.token if last else secrets.token_hex(24)
        self.child: Child | None = None
        self._write_failed = False

    @property
    def access(self) -> Access:
        return Access(url=f"nats://127.0.0.1:{self._port}", token=self._token)

    async def start(self) -> None:
        try:
            await self.restart()
        except LaunchError:
            if self._port == _ANY_PORT:
                raise
            self._port = _ANY_PORT
            await self.restart()

    async def restart(self) -> None:
        """Start at the same address as before."""
        folder = self._home.path
        limit = await asyncio.to_thread(disk.storage_limit, folder)
        config = {
            "host": "127.0.0.1",
            "port": self._port,
            "authorization": {"token": self._token},
            "max_pending": 256 << 20,
            "write_deadline": "60s",
            "jetstream": {
                "max_file_store": limit,
                "sync_interval": "always" if self._sync else "2m",
            },
            **self._settings,
        }
        file = self._home.write(
            "nats.conf", json.dumps(config, indent=1, ensure_ascii=False).encode()
        )
        for stale in folder.glob("*.ports"):
            stale.unlink()
        binary = await asyncio.to_thread(find_server)
        # The folder is given as an argument because a configuration file cannot spell every name.
        command = [binary, "--config", str(file), "--ports_file_dir", str(folder)]
        if "jetstream" not in self._settings:
            command += ["--store_dir", str(folder)]
        self._write_failed = False
        child = self.child = self._group.spawn(command, self._log)
        await child.feed(b"")
        while not (ports := b"".join(file.read_bytes() for file in folder.glob("*.ports"))):
            if not child.running:
                raise LaunchError(
                    f"nats-server did not start. It said:\n{await child.output_tail()}"
                )
            await asyncio.sleep(0.005)
        self.ports = {kind: urlsplit(urls[0]).port for kind, urls in json.loads(ports).items()}
        self._port = self.ports["nats"]

    async def supervise(self) -> None:
        """Restart the server whenever it exits, and when a restart would end its write errors."""
        while child := self.child:
            async with anyio.create_task_group() as group:
                group.start_soon(self._stop_once_disk_recovers, child)
                self._say(f"{describe_exit(await child.wait())}; restarting")
                group.cancel_scope.cancel()
            for failures in itertools.count(1):
                await asyncio.sleep(backoff(failures, first=0.05, longest=5))
                try:
                    await self.restart()
                    break
                except LaunchError as error:
                    self._say(str(error))

    async def stop(self) -> None:
        if self.child:
            await self.child.stop(within=10)

    async def _stop_once_disk_recovers(self, child: Child) -> None:
        """A server whose write failed still serves reads, so it stays until a restart can help."""
        said = False
        while True:
            await asyncio.sleep(_DISK_CHECK_EVERY)
            if not self._write_failed:
                continue
            try:
                await asyncio.to_thread(disk.check, self._home.path)
            except LaunchError as error:
                if not said:
                    self._say(str(error))
                said = True
            else:
                self._say("a write failed, and the disk can be written again; stopping")
                return await child.stop(within=10)

    def _log(self, line: str) -> None:
        if _WRITE_FAILED.search(line):
            self._write_failed = True
        if not _HARMLESS.search(line):
            self._say(line)


@contextlib.asynccontextmanager
async def private_server(folder: Path, **options: Any) -> AsyncIterator[PrivateServer]:
    """Run a server on the data in `folder`, with no launcher and with its log discarded."""
    home = Home(folder)
    with home.held(), contextlib.closing(ProcessGroup()) as group:
        server = PrivateServer(home, group, lambda line: None, **options)
        try:
            await server.start()
            yield server
        finally:
            await server.stop()
