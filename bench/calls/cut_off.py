"""Failover of an agent that is cut off, across a link with delay and loss.

The fleet runs in one new network namespace, and the victim and its launcher in another. Two TUN
devices join them, and this process carries each packet across, so the kernel needs no netem and
TCP meets the loss itself. It needs Linux, `unshare`, `nsenter` and `ip`.
"""

import asyncio
import contextlib
import fcntl
import os
import random
import shutil
import struct
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from io import FileIO
from typing import Any
from urllib.parse import urlsplit

import msgspec

from covey.bench.calls.contenders import ECHO, EchoServer, echo_fleet
from covey.bench.calls.failover import pinned_to, recovery
from covey.bench.harness import Row, spawn_covey
from covey.bench.proxy import Proxy
from covey.protocol import LaunchError
from covey.runtime import Access, Fleet
from covey.runtime.launcher.children import Child, ProcessGroup

# Milliseconds each way, and the percentage of packets that are lost each way.
LINKS = ((1, 0), (25, 1), (100, 5))
_PATIENCE, _JOIN_WITHIN = 30.0, 90.0
_VICTIM = "echo-2"
_UNSHARE = ("unshare", "--user", "--map-root-user", "--net")
_TUNSETIFF, _TUN_WITHOUT_HEADERS = 0x400454CA, 0x1001
_NEAR, _FAR = "192.0.2.1", "192.0.2.2"
_SET_UP_NEAR = f"ip address add {_NEAR} peer {_FAR} dev near; ip link set near up"
_SET_UP_FAR = f"""
    nsenter --target "$0" --net ip link set far netns $$
    ip address add {_FAR} peer {_NEAR} dev far
    ip link set far up
    ip link set lo up
    exec "$@"
"""


def is_possible() -> bool:
    """Whether this machine lets a user make network namespaces and TUN devices."""
    has_tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    trial = [*_UNSHARE, "ip", "tuntap", "add", "mode", "tun"]
    return has_tools and subprocess.run(trial, capture_output=True, check=False).returncode == 0


async def across_links(
    rounds: int, links: Sequence[tuple[int, int]] = LINKS, hold: float = 5.0
) -> list[Row]:
    """For each link: how often it had the agent given up in `hold` seconds, and then the cut."""
    if not is_possible():
        raise LaunchError(
            "This needs Linux, with `unshare`, `nsenter`, `ip`, /dev/net/tun and the right to make "
            "user namespaces. Install iproute2 and util-linux, or run it on another machine."
        )
    order = msgspec.json.encode((rounds, hold, links)).decode()
    child = await asyncio.create_subprocess_exec(
        *_UNSHARE, sys.executable, "-P", "-m", __name__, order, stdout=subprocess.PIPE
    )
    output, _ = await child.communicate()
    if child.returncode:
        raise LaunchError("The fleet in its network namespace failed. Its output is above.")
    rows: list[Row] = msgspec.json.decode(output)
    return rows


class LossyLink:
    """A link between the devices `near` and `far`, and a fleet that has one agent beyond it."""

    def __init__(self, delay: float, loss: float, hold: float) -> None:
        self._delay, self._usual_loss, self._loss, self._hold = delay, loss, loss, hold
        self.false_deaths = 0

    def cut(self, pid: int) -> None:
        self._loss = 1

    @contextlib.asynccontextmanager
    async def fleet(self, access: Access) -> AsyncIterator[EchoServer]:
        self._loss = self._usual_loss
        with self._devices(), contextlib.closing(ProcessGroup()) as group:
            # The server listens only on loopback, so a proxy takes the link's end to it.
            door = Proxy(urlsplit(access.url).port or 0, host=_NEAR)
            async with door, echo_fleet(access, 2) as fleet:
                across = Access(url=door.url, token=access.token)
                beyond = ("unshare", "--net", "sh", "-ec", _SET_UP_FAR, str(os.getpid()))
                far = spawn_covey(
                    group, "run", ECHO, "--fleet", fleet.name, access=across, under=beyond
                )
                first = await _joined(fleet, far)
                await asyncio.sleep(self._hold)
                self.false_deaths += await _joined(fleet, far) != first
                yield pinned_to(fleet, _VICTIM)

    @contextlib.contextmanager
    def _devices(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as exits:
            near, far = (exits.enter_context(FileIO("/dev/net/tun", "r+")) for _ in range(2))
            for end, other, name in ((near, far, b"near"), (far, near, b"far")):
                fcntl.ioctl(end, _TUNSETIFF, struct.pack("16sH22x", name, _TUN_WITHOUT_HEADERS))
                os.set_blocking(end.fileno(), False)
                loop.add_reader(end, self._carry, end, other)
                exits.callback(loop.remove_reader, end)
            subprocess.run(["sh", "-ec", _SET_UP_NEAR], check=True)
            yield

    def _carry(self, source: FileIO, sink: FileIO) -> None:
        def arrive(packet: bytes) -> None:
            with contextlib.suppress(OSError, ValueError):  # The other end is down, or closed.
                sink.write(packet)

        if (packet := source.read(1 << 16)) and random.random() >= self._loss:
            asyncio.get_running_loop().call_later(self._delay, arrive, packet)


async def _joined(fleet: Fleet, launcher: Child) -> str:
    """Wait until the victim is ready, and return its incarnation."""
    ready = asyncio.ensure_future(fleet.until(lambda view: _VICTIM in view.routes.members))
    ends: list[asyncio.Future[Any]] = [ready, asyncio.ensure_future(launcher.wait())]
    await asyncio.wait(ends, timeout=_JOIN_WITHIN, return_when=asyncio.FIRST_COMPLETED)
    if not ready.done():
        raise LaunchError(
            f"The agent beyond the link did not join:\n{await launcher.output_tail()}"
        )
    ends[1].cancel()
    return fleet.view.members[_VICTIM].incarnation


async def _measure(rounds: int, hold: float, links: list[list[int]]) -> list[Row]:
    rows: list[Row] = []
    for milliseconds, percent in links:
        link = LossyLink(milliseconds / 1000, percent / 100, hold)
        times = [await recovery(link.fleet, link.cut, _PATIENCE) for _ in range(rounds)]
        shown = [
            f"not in {_PATIENCE:g}" if t is None else "before the cut" if t < 0 else t
            for t in times
        ]
        rows.append(
            {
                "delay_ms": milliseconds,
                "loss_%": percent,
                "seconds_until_restart": shown,
                "rounds_with_a_false_death": link.false_deaths,
            }
        )
    return rows


if __name__ == "__main__":
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    sys.stdout.buffer.write(
        msgspec.json.encode(asyncio.run(_measure(*msgspec.json.decode(sys.argv[1]))))
    )
