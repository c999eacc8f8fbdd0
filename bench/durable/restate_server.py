"""Runs Restate with one worker, where it can reach nothing beyond this machine."""

import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from covey.bench.harness import free_ports, scratch_folder, silent
from covey.protocol import LaunchError
from covey.runtime.launcher.children import Child, ProcessGroup

PACKAGES = {"restate": "restate-sdk", "granian": "granian", "aiohttp": "aiohttp"}
_START_WITHIN = 120.0

# Posts a value to a path of Restate's ingress, and returns the handler's result.
Ingress = Callable[[str, Any], Awaitable[Any]]


def check_isolated() -> None:
    """Restate asks GitHub for its newest version as it starts, and no setting stops that."""
    if others := [name for _, name in socket.if_nameindex() if name != "lo"]:
        raise LaunchError(
            "Restate contacts the internet when it starts, so it is run only in a network "
            f"namespace that has nothing but loopback, and this one has {', '.join(others)}. Use "
            "`make bench-durable`, or: unshare -rn sh -c 'ip link set lo up && covey bench ...'"
        )


@contextlib.asynccontextmanager
async def restate_server(binary: Path) -> AsyncIterator[Ingress]:
    """Restate on its defaults, which sync every write, but with a partition for each of 2 cores."""
    check_isolated()
    if missing := [package for module, package in PACKAGES.items() if not find_spec(module)]:
        raise LaunchError(f"Restate's side cannot run. Do: pip install {' '.join(missing)}")
    import aiohttp

    node, ingress, admin, worker = free_ports(4)
    async with contextlib.AsyncExitStack() as exits:
        folder = exits.enter_context(scratch_folder())
        group = exits.enter_context(contextlib.closing(ProcessGroup()))
        settings = {
            "RESTATE_DISABLE_TELEMETRY": "true",
            "RESTATE_BASE_DIR": str(folder),
            "RESTATE_BIND_IP": "127.0.0.1",
            "RESTATE_BIND_PORT": str(node),
            "RESTATE_INGRESS__BIND_ADDRESS": f"127.0.0.1:{ingress}",
            "RESTATE_ADMIN__BIND_ADDRESS": f"127.0.0.1:{admin}",
            "RESTATE_DEFAULT_NUM_PARTITIONS": "2",
        }
        granian = f"-P -m granian --interface asgi --http 2 --loop uvloop --port {worker}".split()
        children = [
            group.spawn([str(binary.absolute())], silent, environment={**os.environ, **settings}),
            group.spawn([sys.executable, *granian, f"{__package__}.on_restate:app"], silent),
        ]
        for child in children:
            await child.feed(b"")
        session = await exits.enter_async_context(
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),
                headers={"Content-Type": "application/json"},
                raise_for_status=True,
            )
        )

        async def post(port: int, path: str, value: Any) -> Any:
            url = f"http://127.0.0.1:{port}/{path}"
            async with session.post(url, data=msgspec.json.encode(value)) as response:
                return msgspec.json.decode(await response.read())

        async def register() -> None:
            await post(admin, "deployments", {"uri": f"http://127.0.0.1:{worker}"})
            await post(ingress, "steps/run", 1)

        await _until_it_works(register, aiohttp.ClientError, children)
        yield lambda path, value: post(ingress, path, value)


async def _until_it_works(
    attempt: Callable[[], Awaitable[None]], refusal: type[Exception], children: list[Child]
) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_START_WITHIN):
            while all(child.running for child in children):
                with contextlib.suppress(refusal):
                    return await attempt()
                await asyncio.sleep(0.2)
    said = "\n".join([await child.output_tail() for child in children])
    raise LaunchError(f"Restate did not start. It and its worker said:\n{said}")
