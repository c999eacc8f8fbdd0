"""The mains of the launchers' and clients' processes. Each reads a Part from its standard input."""

import sys

import msgspec
import uvloop

from covey.bench.chaos.cast import FLEET, REPLICAS, Part
from covey.runtime import FleetConfig, RoleConfig, connect
from covey.runtime.launcher.foreground import until_signalled
from covey.runtime.launcher.launch import up


async def _client(part: Part) -> None:
    from covey.bench.chaos.client import Client
    from covey.bench.chaos.tampering import tamper

    tamper(part.terms)
    async with connect(part.access, fleet=FLEET) as fleet:
        await Client(part, fleet).run()


async def _launcher(part: Part) -> None:
    options = {"record": str(part.record_of("agents")), "terms": msgspec.to_builtins(part.terms)}
    roles = {
        role: RoleConfig(run=f"covey.bench.chaos.roles:{role}", replicas=count, options=options)
        for role, count in REPLICAS.items()
    }
    config = FleetConfig(name=FLEET, agents=roles)
    running = up(config, url=part.access, topology="star", folder=part.folder)
    await until_signalled(running, lambda launcher: None)


if __name__ == "__main__":
    given = msgspec.json.decode(sys.stdin.buffer.read(), type=Part)
    uvloop.run((_client if given.name.startswith("client") else _launcher)(given))
