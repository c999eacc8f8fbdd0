"""What metrics cost: the same calls when counted and scraped once a sample, and with neither."""

import asyncio
import statistics
from functools import partial
from urllib.request import urlopen

from msgspec import Struct

from covey.bench.calls.contenders import rate
from covey.bench.calls.peers import TEXT, PeerWork, perform
from covey.bench.harness import interleave, ratio, scratch_server, silent
from covey.runtime import Agent, FleetConfig, RoleConfig, connect
from covey.runtime.core.counters import HandlerTiming, Traffic
from covey.runtime.launcher.launch import up

_COUNTING = [(Traffic, "count", Traffic.count), (HandlerTiming, "observe", HandlerTiming.observe)]

echo = Agent("echo")
echo.handler(perform, name="echo")


@echo.handler
async def switch(on: bool) -> None:
    """covey has no setting that stops counting, so a C function that does nothing stands in."""
    for owner, name, method in _COUNTING:
        setattr(owner, name, method if on else staticmethod(slice))


class Cost(Struct):
    in_flight: int
    requests_per_second: float
    versus_uncounted: float


async def measure(*, rounds: int, seconds: float) -> list[Cost]:
    config = FleetConfig(agents={"echo": RoleConfig(run=f"{__name__}:echo")}, metrics=0)
    async with (
        scratch_server() as server,
        up(config, url=server.access, say=silent) as launcher,
        connect(server.access, fleet=launcher.config.name) as fleet,
    ):
        call = partial(fleet.call, "echo", "echo", PeerWork(TEXT), returns=PeerWork)

        async def sample(on: bool, in_flight: int) -> float:
            await asyncio.gather(switch(on), fleet.call("echo", "switch", on))
            scrape = asyncio.to_thread(lambda: urlopen(launcher.metrics_url).read() if on else None)
            try:
                return float((await asyncio.gather(rate(call, in_flight, seconds), scrape))[0])
            finally:
                await switch(True)

        costs = []
        for in_flight in (1, 256):
            sides = {side: partial(sample, side == "on", in_flight) for side in ("on", "off")}
            on, off = (await interleave(sides, rounds)).values()
            costs.append(Cost(in_flight, statistics.median(on), ratio(on, off)))
    return costs
