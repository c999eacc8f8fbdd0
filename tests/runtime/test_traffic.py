"""What a bare NATS client sees on the bus, and what it can do there."""

import asyncio
import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import jsonschema
import nats
import pytest

from covey.protocol import json_schema
from covey.runtime import Agent, Context, relay
from covey.topologies import Custom, Hierarchical, Mesh, Star
from tests.probe import Work, probe
from tests.support import eventually, observed

DOCS = Path(__file__).parents[2] / "docs"
RING = [(n, (n + 1) % 6) for n in range(6)]
SHAPES = {
    "mesh": (Mesh(), [(a, b) for a in range(6) for b in range(a)]),
    "star": (Star(hub="n-2"), [(2, n) for n in (0, 1, 3, 4, 5)]),
    "fan-out": (Hierarchical(fan_out=2), [(0, 1), (0, 2), (1, 3), (1, 4), (2, 5)]),
    "groups": (
        Hierarchical(groups=[["n-0", "n-1", "n-2"], ["n-3", "n-4", "n-5"]]),
        [(0, 1), (0, 2), (0, 3), (3, 4), (3, 5)],
    ),
    "ring": (Custom(edges=[(f"n-{a}", f"n-{b}") for a, b in RING]), RING),
}


def node(heard):
    agent = Agent("n")
    agent.handler(lambda: 1, name="one")
    agent.reducer(lambda a, b: a + b, name="add")
    agent.on("news")(lambda text, ctx: heard.update([(text, ctx.fleet.id)]))

    @agent.handler
    async def talk(ctx: Context):
        for member in ctx.fleet.members():
            await ctx.fleet.call(member.id, "one")
        await ctx.fleet.broadcast("news", ctx.fleet.id)
        return (await ctx.fleet.gather("n", "one", reduce="add")).value

    return agent


@pytest.mark.parametrize(("topology", "pairs"), SHAPES.values(), ids=SHAPES)
async def test_envelopes_take_the_topologys_edges_and_no_others(start_fleet, topology, pairs):
    heard = Counter()
    async with start_fleet(node(heard), replicas=6, topology=topology) as fleet:
        async with observed(fleet) as seen:
            assert list((await fleet.gather("n", "talk")).answers.values()) == [6] * 6
            await fleet.broadcast("news", "outside")
        await eventually(lambda: heard.total() == 7 * 6)
        entries = {fleet.routes.entry} - {None} or set(fleet.routes.members)
    edges = {frozenset((f"n-{a}", f"n-{b}")) for a, b in pairs}
    edges |= {frozenset((fleet.id, entry)) for entry in entries}
    assert {frozenset((sender, receiver)) for sender, receiver, _ in seen} == edges
    assert set(heard.values()) == {1}
    # Copies marked `resent` appear only if the machine stalls for a second.
    copies = [
        (e["payload"], to) for _, to, e in seen if e["type"] == "broadcast" and "resent" not in e
    ]
    assert len(copies) == len(set(copies)) == 6 * 5 + 6
    validator = jsonschema.Draft202012Validator(json_schema())
    assert all(validator.is_valid(envelope) for _, _, envelope in seen)


async def test_relays_merge_answers_on_the_way_up(start_fleet):
    async with start_fleet(node(Counter()), replicas=7, topology=Hierarchical(fan_out=2)) as fleet:
        async with observed(fleet) as seen:
            assert (await fleet.gather("n", "one", reduce="add")).value == 7
    sent_up = {sender: e["payload"] for sender, _, e in seen if e["type"] == "response"}
    assert sent_up == {"n-0": 7, "n-1": 3, "n-2": 3, "n-3": 1, "n-4": 1, "n-5": 1, "n-6": 1}


async def test_a_relay_of_another_role_passes_answers_on_unmerged(start_fleet):
    async with start_fleet(
        node(Counter()), relay, replicas={"n": 3}, topology=Star(hub="relay")
    ) as fleet:
        assert (await fleet.gather("n", "one", reduce="add")).value == 3


async def test_a_hub_that_does_not_work_gets_no_calls(start_fleet):
    async with start_fleet(probe, replicas=3, topology=Star(relays_work=False)) as fleet:
        assert {await fleet.call("probe", "who") for _ in range(9)} == {"probe-1", "probe-2"}
        assert (await fleet.gather("probe", "who")).contributors == ("probe-1", "probe-2")


def line(method="echo", payload=1, **fields):
    envelope = {
        "sender": "bare",
        "receiver": "probe",
        "type": "request",
        "payload": payload,
        "timestamp": 0,
        "correlation_id": f"{method}-{payload}",
        "method": method,
    }
    return json.dumps(envelope | fields).encode() + b"\n"


# Past what the parser can follow on any Python: newer ones go as far as the C stack allows.
DEEP = line(payload="here").replace(b'"here"', b"[" * 450_000 + b"]" * 450_000)
BAD_LINES = [b"{not json\n", b'{"sender": 1}\n', b"\xff\xfe\n", DEEP, line(version=99)]


async def test_the_documented_bare_client_calls_an_agent(start_fleet, tmp_path):
    script = (DOCS / "protocol.md").read_text().partition('title="bare_client.py"\n')[2]
    script = script.partition("```")[0]
    assert "import covey" not in script and "from covey" not in script
    reader = Agent("reader")
    reader.handler(lambda doc: Counter(doc["text"].split()), name="count")
    async with start_fleet(reader, replicas=2, topology="star") as fleet:
        done = await asyncio.to_thread(
            subprocess.run,
            [sys.executable, "-c", script],
            env={"COVEY_URL": fleet.url, "COVEY_FLEET": fleet.name},
            capture_output=True,
        )
    assert done.stdout == b"{'to': 2, 'be': 2, 'or': 1, 'not': 1}\n", done.stderr


def test_the_published_schema_is_the_generated_one():
    published = json.loads((DOCS / "envelope.schema.json").read_text())
    assert published == json.loads(json.dumps(json_schema())), "run `make schema`"


async def test_the_door_answers_every_line_good_or_bad(start_fleet, journal):
    work = vars(Work(journal.path))
    async with start_fleet(probe) as fleet, await nats.connect(fleet.url) as client:
        inbox = await client.subscribe(client.new_inbox())

        async def knock(message, answers):
            await client.publish(f"covey.{fleet.name}.door", message, inbox.subject)
            return [json.loads((await inbox.next_msg(30)).data) for _ in range(answers)]

        answers = await knock(line(payload=1) + b"".join(BAD_LINES) + line(payload=2), 7)
        assert [a["payload"] for a in answers if "status" not in a] == [1, 2]
        assert {a["payload"]["type"] for a in answers if "status" in a} == {"InvalidEnvelope"}
        (unknown,) = await knock(line("nothing"), 1)
        assert unknown["payload"]["type"] == "UnknownMethod"
        *chunks, end = await knock(line("count", work, action="stream"), 2001)
        assert [c["payload"] for c in chunks] == list(range(2000)) and end["status"] == "end"
        (heard,) = await knock(line("news", work, type="broadcast"), 1)
        assert heard["payload"] == ["probe-0"]


async def test_a_stream_through_the_door_goes_no_faster_than_its_reader(start_fleet):
    agent, made, ended = Agent("probe"), [], asyncio.Event()

    @agent.handler
    async def endless():
        try:
            while True:
                made.append(None)
                yield "x" * 100_000
        finally:
            ended.set()

    async with start_fleet(agent) as fleet, await nats.connect(fleet.url) as client:
        inbox = await client.subscribe(client.new_inbox())
        request = line("endless", None, action="stream")
        await client.publish(f"covey.{fleet.name}.door", request, inbox.subject)
        for round in (1, 2):
            while (got := json.loads((message := await inbox.next_msg(30)).data))[
                "status"
            ] != "sent":
                pass
            await asyncio.sleep(0.2)
            assert got["seq"] == 11 * round and not inbox.pending_msgs and len(made) < 200
            if round == 2:
                await inbox.unsubscribe()
            await message.respond(b"")
        await asyncio.wait_for(ended.wait(), 30)


async def test_bad_envelopes_on_a_link_are_counted_and_their_neighbours_served(start_fleet):
    agent = Agent("probe")
    agent.handler(lambda payload: payload, name="echo")
    agent.handler(lambda: time.sleep(0.8), name="slow")
    agent.on("news")(lambda: None)
    agent.handler(lambda ctx: ctx.fleet.stats.refused["malformed"], name="refused")
    async with start_fleet(agent) as fleet, await nats.connect(fleet.url) as client:
        inbox = await client.subscribe(f"covey.{fleet.name}.to.bare.*")
        link = f"covey.{fleet.name}.to.probe-0.bare"
        for index in range(70):  # one envelope of 70 MB
            await client.publish(link, b"x" * 1_000_000, headers={"Covey-Part": f"{index}/70"})
        await client.publish(link, b"x", headers={"Covey-Part": "nonsense"})
        odd = [
            line(receiver="no such > member"),
            line("slow", receiver="probe-0", sender="a b\r\n"),
            line(
                "on:news",
                receiver="probe-0",
                type="broadcast",
                targets=["probe-0"],
                time_left=-1e9,
                sender="x",
            ),
        ]
        good = [line(payload=n, receiver="probe-0") for n in (1, 2)]
        await client.publish(link, b"".join([good[0], *BAD_LINES, *odd, good[1]]))
        answers = []
        while len(answers) < 3:
            answers += map(json.loads, (await inbox.next_msg(30)).data.splitlines())
        assert {answer["payload"] for answer in answers} == {1, 2, None}
        await asyncio.sleep(0.7)  # by when the agent has asked after the slow call's sender
        assert await fleet.call("probe", "refused") == len(BAD_LINES) + 2
