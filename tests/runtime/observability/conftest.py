import contextlib
import secrets

import pytest

from covey.runtime import FleetConfig, RoleConfig, connect
from covey.runtime.launcher.launch import up


@pytest.fixture
def launched(covey_server):
    """Readers as real processes: gives the launcher and a client."""

    @contextlib.asynccontextmanager
    async def start(replicas=1, say=lambda source, line: None, **settings):
        role = RoleConfig(run="tests.runtime.observability.agents:reader", replicas=replicas)
        settings = {"name": f"test-{secrets.token_hex(4)}", "metrics": 0, **settings}
        config = FleetConfig(agents={"reader": role}, **settings)
        async with up(config, url=covey_server, say=say) as launcher:
            async with connect(covey_server, fleet=config.name) as fleet:
                yield launcher, fleet

    return start
