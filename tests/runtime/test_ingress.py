"""Tasks, actors and pauses from plain NATS clients, as docs/protocol.md tells them."""

import json
import os
import subprocess
from pathlib import Path

import nats
import pytest

from covey.runtime import Agent, Context

ROOT = Path(__file__).parents[2]


def documented(page, title):
    return (ROOT / "docs" / page).read_text().split(f'title="{title}"\n')[1].partition("```")[0]


def agents_of(page, title):
    names = {"__name__": __name__}
    exec(documented(page, title), names)
    return [value for value in names.values() if isinstance(value, Agent)]


@pytest.mark.node
def test_nodes_client_submits_reads_calls_an_actor_and_answers_a_pause(start_fleet, tmp_path):
    (tmp_path / "client.mjs").write_text(documented("protocol.md", "client.mjs"))
    (tmp_path / "node_modules").symlink_to(ROOT / ".tools/nats-js/node_modules")
    agents = agents_of("tasks.md", "counters.py") + agents_of("actors.md", "support.py")
    with start_fleet(*agents, *agents_of("workflows-on-a-fleet.md", "shop.py")) as fleet:
        env = {"PATH": os.environ["PATH"], "COVEY_URL": fleet.url, "COVEY_FLEET": fleet.name}
        done = subprocess.run(
            ["node", "client.mjs"], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert done.stdout == "3\n1\nPay 400? done true\n", done.stderr
        assert fleet.task("opening").result() == 3
        assert fleet.call("support", "history", key="case-7") == ["Hello"]


async def test_submissions_are_repeatable_and_their_mistakes_are_answered(start_fleet):
    tally = Agent("tally", actor=list[int])

    @tally.handler
    async def add(number: int, ctx: Context) -> list[int]:
        ctx.actor.append(10 // number)
        return ctx.actor

    async with start_fleet(tally) as fleet, await nats.connect(fleet.url) as client:

        async def ask(action, payload, **more):
            request = {"sender": "me", "receiver": "tally", "type": "request", "method": "add"}
            request |= {"timestamp": 0, "correlation_id": "1", "action": action, "key": "k"}
            data = json.dumps(request | {"payload": payload} | more).encode()
            reply = json.loads((await client.request(f"covey.{fleet.name}.door", data, 30)).data)
            return reply["payload"]["type"] if "status" in reply else reply["payload"]

        twice = [await ask("submit", 2, idempotency_key="a") for _ in range(2)]
        assert twice == [{"id": "a", "created": True}, {"id": "a", "created": False}]
        assert await ask("result", "a") == [5]
        assert await ask("submit", 3, idempotency_key="a") == "TaskIdInUse"
        dead = await ask("submit", 0, options={"retries": 0})
        assert await ask("result", dead["id"]) == "ZeroDivisionError"
        late = await ask("submit", 1, options={"delay": 3600})
        assert await ask("result", late["id"], time_left=0.05) == "CallTimeout"
        assert await ask("result", "never") == "UnknownTask"
        assert await ask("result", 7) == await ask("submit", 1, options=7) == "InvalidPayload"
        assert await ask("submit", 1, options={"retires": 1}) == "ConfigError"
        assert await ask("submit", 1, method="sub") == "UnknownMethod"
