import asyncio
import itertools

import pytest

from covey.runtime.bus.access import Access
from covey.runtime.membership.joining import open_node
from tests.simulation.network import Server
from tests.simulation.world import Process, World

_fleets = itertools.count()


async def _on_node(test, access, name, **parts):
    async with open_node(access, name, "contract", **parts) as node:
        return await test(node)


@pytest.fixture
def fleet_name():
    return f"contract{next(_fleets)}"


@pytest.fixture
def in_memory(fleet_name):
    """Runs `test(node)` on the model, and returns what it does."""

    def run(test):
        with World(0).running() as world:
            process, access = Process(world, "contract"), Access(url="nats://memory:4222")
            parts = {"clock": process.clock, "system": process.system}
            work = _on_node(test, access, fleet_name, transport=Server(world).transport, **parts)
            result = world.finish(process.create_task(work))
        assert not world.crashes
        return result

    return run


@pytest.fixture
def on_jetstream(covey_server, fleet_name):
    """Runs `test(node)` on a real server, and returns what it does."""

    def run(test):
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            return runner.run(_on_node(test, covey_server, fleet_name))

    return run


@pytest.fixture(params=["in_memory", "on_jetstream"])
def on_either(request):
    return request.getfixturevalue(request.param)
