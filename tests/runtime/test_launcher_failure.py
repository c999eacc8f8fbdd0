"""What becomes of a launcher's replicas when one of its own services fails."""

import asyncio
import secrets

from msgspec.structs import replace

from covey.runtime import connect
from covey.runtime.launcher.launch import up
from tests.probe import Work
from tests.support import eventually, is_running, probes


async def test_replicas_finish_their_work_after_their_launcher_fails(covey_server, tmp_path):
    async def broken():
        raise RuntimeError("broken on request")

    config, journal = replace(probes(1), name=f"test-{secrets.token_hex(4)}"), tmp_path / "journal"
    async with up(config, url=covey_server) as launcher:
        async with connect(covey_server, fleet=config.name) as fleet:
            [replica] = launcher.replicas
            # The work lasts for several heartbeats, each of which writes to the launcher.
            call = asyncio.create_task(fleet.call("probe", "work_once", Work(str(journal), 1.5)))
            await eventually(journal.exists)
            launcher.node.services.start(broken)
            assert str(await launcher.node.services.failure) == "broken on request"
            assert await call == {"member": "probe-0", "attempt": 1}
    assert await replica.child.wait() == 0
    assert not is_running(replica.child.pid)
