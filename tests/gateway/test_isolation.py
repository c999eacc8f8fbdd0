import asyncio
import multiprocessing
import sys

import httpx

from covey.gateway import Gateway
from covey.runtime import Agent, connect
from tests.gateway.visitors import bearer, refusal, tokens, visiting


def test_forked_gateways_give_different_tasks_different_ids(start_fleet):
    agent, forking = Agent("till"), multiprocessing.get_context("fork")
    agent.handler(lambda cents: cents, name="pay")
    ids = forking.Queue()

    async def submit():
        async with connect(fleet.url, fleet=fleet.name) as own:
            transport = httpx.ASGITransport(Gateway(own, tokens))
            async with httpx.AsyncClient(transport=transport, headers=bearer("ada")) as http:
                task = {"role": "till", "method": "pay", "payload": 500}
                ids.put((await http.post("http://127.0.0.1/v1/tasks", json=task)).json()["id"])

    with start_fleet(agent) as fleet:
        for _ in range(2):
            fork = forking.Process(target=lambda: asyncio.run(submit()), daemon=True)
            fork.start()
            fork.join(30)
    assert ids.get(timeout=1) != ids.get(timeout=1)


async def test_an_authenticator_that_exits_fails_one_request_and_shows_nothing(fleet):
    async with visiting(fleet, lambda request: sys.exit("private")) as http:
        response = await http.get("/v1/tasks/any")
    assert refusal(response) == (500, "InternalError") and "private" not in response.text
