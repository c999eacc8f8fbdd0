"""The entry point of each launcher and client, which reads its settings from standard input."""

import sys

import msgspec
import uvloop

from covey.bench.chaos.settings import FLEET, WORKER, WORKERS, ProcessSettings, Tampering
from covey.runtime import FleetConfig, RoleConfig, connect
from covey.runtime.launcher.foreground import until_signalled
from covey.runtime.launcher.launch import up


async def _client(settings: ProcessSettings) -> None:
    from covey.bench.chaos.client import ChaosClient

    async with connect(settings.access, fleet=FLEET) as fleet:
        await ChaosClient(settings, fleet).run()


async def _launcher(settings: ProcessSettings) -> None:
    options = {
        "record": str(settings.record_of("agents")),
        "tampering": msgspec.to_builtins(settings.tampering),
    }
    roles = {
        role: RoleConfig(
            run=f"covey.bench.chaos.roles:{role}",
            replicas=WORKERS if role == WORKER else 1,
            options=options,
        )
        for role in settings.roles
    }
    config = FleetConfig(name=FLEET, agents=roles)
    running = up(config, url=settings.access, topology="star", folder=settings.folder)
    await until_signalled(running, lambda launcher: None)


if __name__ == "__main__":
    given = msgspec.json.decode(sys.stdin.buffer.read(), type=ProcessSettings)
    if given.tampering != Tampering():
        from covey.bench.chaos.tampering import tamper

        tamper(given.tampering)
    uvloop.run((_client if given.name.startswith("client") else _launcher)(given))
