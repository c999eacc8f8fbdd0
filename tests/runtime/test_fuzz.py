"""Well-formed envelopes with senseless values, sent to a fleet of the test's own."""

import json
import random
from typing import get_args

import nats
import pytest

from covey.protocol.envelope import Action, Kind, Status
from covey.runtime import Agent
from tests.support import incarnations

NAMES = ["n", "n-0", "n-1", "n-2", "bare", "", "*", ">", "a.b c\r\n", "é" * 5000]
METHODS = ["echo", "count", "once", "on:news", "news", "reduce:add", "", "no such"]
NUMBERS = [0, 1, 2, 3, -1, 4097, 2**63 - 1, -(2**63)]
SECONDS = [None, 0, 0.01, 5, -1, 1e308, -1e308]
PAYLOADS = [None, 1, "text", [], [1, 2], {"id-1": [1, 0, 0]}, {"id-2": [1, -5, 2**62]}, {"type": 1}]
VALUES = {
    "sender": NAMES,
    "receiver": NAMES,
    "type": get_args(Kind),
    "payload": PAYLOADS,
    "timestamp": [0, -1e308],
    "correlation_id": [*(f"id-{n}" for n in range(200)), "", "a b"],
    "method": METHODS,
    "time_left": SECONDS,
    "action": get_args(Action),
    "status": get_args(Status),
    "resent": [True, False],
    "incarnation": ["", "old"],
    "idempotency_key": ["", "k" * 2000],
    "chain": [[], ["n-0"], NAMES, ["n-1"] * 100],
    "targets": [[], ["n-0"], ["n-1"], ["n-0", "n-1", "n-2"], ["n-1", "n-1"], NAMES],
    "reduce": ["", "n.add", "n.", ".", "other.add"],
    "trace": ["", "00-zz"],
    **dict.fromkeys(["attempt", "load", "max_load", "seq", "crashes", "hops", "version"], NUMBERS),
}


def agent():
    agent = Agent("n")

    @agent.handler
    @agent.on("news")
    async def echo(payload):
        return payload

    @agent.handler
    async def count():
        for number in range(3):
            yield number

    agent.handler(echo, name="once", at_most_once=True)
    agent.reducer(lambda a, b: a + b, name="add")
    return agent


def envelope(rng, to):
    fields = {"sender": "bare", "receiver": to, "type": "request", "payload": 1, "timestamp": 0}
    fields |= {name: rng.choice(VALUES[name]) for name in ("correlation_id", "method", "action")}
    fields |= {
        name: rng.choice(VALUES[name]) for name in rng.sample(list(VALUES), rng.randrange(6))
    }
    return json.dumps(fields).encode() + b"\n"


@pytest.mark.parametrize("messages", [300, pytest.param(20_000, marks=pytest.mark.long)])
async def test_no_envelope_harms_an_agent(start_fleet, caplog, messages):
    rng = random.Random(messages)
    async with start_fleet(agent(), replicas=3, topology="star") as fleet:
        before = incarnations(fleet)
        async with await nats.connect(fleet.url) as client:
            for sent in range(messages):
                to = rng.choice([*before, fleet.id])
                subject = rng.choice([f"to.{to}.bare", f"to.{to}.n-1", "door", f"beat.{to}"])
                lines = b"".join(envelope(rng, to) for _ in range(10))
                await client.publish(f"covey.{fleet.name}.{subject}", lines, rng.choice(["", "x"]))
                if sent % 50 == 0:
                    await fleet.gather("n", "echo", 1, timeout=30)
        assert (await fleet.gather("n", "echo", 1, reduce="add", timeout=30)).value == 3
        assert incarnations(fleet) == before
    assert not [r for r in caplog.records if r.exc_info], caplog.text
