import asyncio
import json
import re
import signal

import pytest

from tests.cli.test_fleet import shell  # noqa: F401
from tests.gateway.visitors import bearer, client, listening, refusal

FLEET = '[agents.desk]\nrun = "tests.gateway.desk:desk"\n'


@pytest.mark.heavy
async def test_up_prints_a_link_and_a_second_gateway_takes_an_authenticator(shell):  # noqa: F811
    (shell.folder / "fleet.toml").write_text(FLEET)
    up = await shell.start("up", "--console")
    url, token = re.search(r"console: (\S+)/#token=(\S+)", up.output()).groups()
    async with client(url) as http:
        assert refusal(await http.get("/v1/members"))[0] == 401
        members = await http.get("/v1/members", headers={"authorization": f"Bearer {token}"})
        assert [member["id"] for member in members.json()] == ["desk-0"]

    own = await shell.start("gateway", "--port", "0", "--auth", "tests.gateway.visitors:tokens")
    async with client(re.search(r"console: (\S+)/\n", own.output())[1]) as http:
        assert (await http.post("/v1/call/desk/echo", json="hello")).json() == "hello"
        async with listening(http, "GET", "/v1/pictures", headers=bearer("operator")) as events:
            assert (await anext(events)).json()["snapshot"]["members"][0]["state"] == "ready"
            own.send_signal(signal.SIGTERM)
            assert [event async for event in events][-1].event == "error"
    up.send_signal(signal.SIGINT)
    assert [await asyncio.to_thread(process.wait) for process in (own, up)] == [0, 0]


@pytest.mark.long
def test_the_benchmark_runs(shell):  # noqa: F811
    done = shell.run("bench", "gateway", "--rounds=1", "--seconds=0.05", "--streams=20", "--json")
    figures = {figure["name"]: figure["value"] for figure in json.loads(done.stdout)["figures"]}
    assert figures["a 200-byte call"] > 0 and figures["  with 20 open"] > 0
