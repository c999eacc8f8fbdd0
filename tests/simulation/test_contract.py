"""The model and a real server must pass the same tests, and give the same answers."""

import asyncio
import contextlib
import functools
import json
from base64 import b64decode
from random import Random

import pytest

from covey.protocol import Conflict
from covey.runtime.bus import jetstream
from covey.runtime.bus.connection import NoResponders
from covey.runtime.bus.jetstream import SECOND
from tests.simulation.streams import EXPECT


def contract(test):
    """Make a test of `async def test(node)` that runs on each of the two servers."""

    def on_each(on_either):
        on_either(test)

    return on_each


class Raw:
    """One stream, spoken to without covey's storage layer."""

    @classmethod
    async def create(cls, node, **config):
        self = cls()
        self.connection, self.name = node.connection, node.subjects.fleet
        self.inbox, self.arrivals = self.connection.new_inbox(), asyncio.Queue()
        await self.connection.subscribe(self.inbox, self.arrivals.put_nowait)
        await jetstream.ensure_stream(self.connection, self.name, subjects=[self.on(">")], **config)
        return self

    def on(self, key):
        return f"{self.name}.{key}"

    async def ask(self, subject, data=b"", headers=None):
        return json.loads(
            (await self.connection.request(subject, data, headers=headers, timeout=10)).data
        )

    async def api(self, verb, body, tail=""):
        return await self.ask(f"$JS.API.{verb}.{self.name}{tail}", json.dumps(body).encode())

    def send(self, verb, body, tail=""):
        subject = f"$JS.API.{verb}.{self.name}{tail}"
        self.connection.publish(subject, json.dumps(body).encode(), self.inbox)

    async def next(self):
        return await asyncio.wait_for(self.arrivals.get(), 10)

    async def pull(self, **request):
        self.send("CONSUMER.MSG.NEXT", {"batch": 1, "expires": 5 * SECOND} | request, ".workers")
        return await self.next()

    async def answer(self, delivery, body):
        await self.connection.request(delivery.reply, body, timeout=10)


async def work_queue(node, ack_wait):
    raw = await Raw.create(node, retention="workqueue")
    config = {
        "durable_name": "workers",
        "ack_policy": "explicit",
        "ack_wait": int(ack_wait * SECOND),
    }
    await raw.api("CONSUMER.CREATE", {"stream_name": raw.name, "config": config}, ".workers")
    for data in (b"1", b"2"):
        await raw.ask(raw.on("ready"), data)
    # A consumer hears of a write a little after its writer does.
    while (await raw.api("CONSUMER.INFO", {}, ".workers"))["num_pending"] < 2:
        await asyncio.sleep(0.01)
    return raw


async def values(entries):
    return [entry.value async for entry in entries]


@contract
async def test_subjects_wildcards_queue_groups_and_no_responders(node):
    connection, name, heard = node.connection, node.subjects.fleet, []
    for pattern, queue in ("a.*", ""), ("a.>", ""), ("*.b", "group"), ("*.b", "group"):
        await connection.subscribe(f"{name}.{pattern}", lambda _, p=pattern: heard.append(p), queue)
    connection.publish(f"{name}.a.b")
    connection.publish(f"{name}.a.b.c")
    with pytest.raises(NoResponders):
        await connection.request(f"{name}.a", timeout=10)
    await connection.round_trip()
    assert sorted(heard) == ["*.b", "a.*", "a.>", "a.>"]


@contract
async def test_a_ticket_comes_again_until_anyone_acknowledges_it(node):
    raw = await work_queue(node, ack_wait=60)
    first = await raw.pull()
    assert (first.subject, first.data) == (raw.on("ready"), b"1")
    assert jetstream.delivery_of(first).pending == 1
    await raw.answer(first, b"-NAK")
    again = await raw.pull()
    assert (again.data, jetstream.delivery_of(again).consumer_sequence) == (b"1", 2)
    await raw.answer(first, b"+ACK")
    await raw.answer(again, b"-NAK")
    second = await raw.pull()
    assert second.data == b"2"
    await raw.answer(second, b'-NAK {"delay":%d}' % (60 * SECOND))
    assert (await raw.pull(expires=SECOND // 20)).headers["Status"] == "408"
    assert (await raw.api("CONSUMER.INFO", {}, ".workers"))["num_ack_pending"] == 1
    assert (await raw.api("STREAM.INFO", {}))["state"]["messages"] == 1
    # A recall builds the subject from the sequence alone.
    raw.connection.publish(f"$JS.ACK.{raw.name}.workers.1.2.3.0.0", b"-NAK")
    assert (await raw.pull()).data == b"2"


@contract
async def test_an_unanswered_ticket_comes_again_and_a_deaf_pull_gets_nothing(node):
    raw = await work_queue(node, ack_wait=0.1)
    await raw.api("STREAM.MSG.DELETE", {"seq": 2})
    assert (await raw.pull()).data == b"1"
    subject = f"$JS.API.CONSUMER.MSG.NEXT.{raw.name}.workers"
    raw.connection.publish(subject, b'{"batch":1}', raw.connection.new_inbox())
    again = await raw.pull()
    assert (again.data, jetstream.delivery_of(again).consumer_sequence) == (b"1", 2)


@contract
async def test_a_write_is_republished_and_expires(node):
    name = node.subjects.fleet
    rule = {"src": f"{name}.>", "dest": f"{name}_changed.>", "headers_only": True}
    raw = await Raw.create(node, republish=rule, allow_msg_ttl=True)
    await raw.connection.subscribe(rule["dest"], raw.arrivals.put_nowait)
    await raw.ask(raw.on("a.b"), b"kept")
    await raw.ask(raw.on("a.b"), b"brief", {"Nats-TTL": "1s", "Own": "header"})
    await raw.next()
    notice = await raw.next()
    assert (notice.subject, notice.data) == (f"{name}_changed.a.b", b"")
    shown = [notice.headers[h] for h in ("Nats-Sequence", "Nats-Last-Sequence", "Own")]
    assert shown == ["2", "1", "header"]
    async with asyncio.timeout(20):
        while (await raw.api("STREAM.INFO", {}))["state"]["messages"] == 2:
            await asyncio.sleep(0.1)
    assert (await raw.api("STREAM.MSG.GET", {"last_by_subj": raw.on(">")}))["message"]["seq"] == 1


@contract
async def test_one_of_many_racing_writers_wins(node):
    await (store := node.stores.get("race", format=1, history=False)).ensure()
    keys = [f"key{index % 20}" for index in range(60)]
    puts = (store.put(key, b"%d" % index, expect=0) for index, key in enumerate(keys))
    ends = await asyncio.gather(*puts, return_exceptions=True)
    won = {keys[i]: (b"%d" % i, end) for i, end in enumerate(ends) if not isinstance(end, Conflict)}
    assert sum(isinstance(end, Conflict) for end in ends) == 40
    entries = await asyncio.gather(*map(store.get, won))
    assert {entry.key: (entry.value, entry.revision) for entry in entries} == won


@contract
async def test_a_log_is_scanned_followed_and_purged(node):
    await (store := node.stores.get("log", format=1, history=True)).ensure()
    large = bytes(1_500_000)
    revisions = [await store.put(k, v) for k, v in (("a.x", b"1"), ("b.x", large), ("a.y", b"3"))]
    assert await values(store.scan("*.x")) == [b"1", large]
    assert [entry.value for entry in await store.newest("a.*", limit=5)] == [b"3", b"1"]
    async with contextlib.aclosing(store.follow("a.>", after=revisions[-1])) as following:
        coming = asyncio.ensure_future(anext(following))
        await store.put("a.x", b"4")
        assert (await coming).value == b"4"
    await store.purge("a.*", before=revisions[-1])
    assert await values(store.scan("a.*")) == [b"3", b"4"]
    assert await store.count("a.*") == 2


async def random_requests(node, *, seed, history):
    """What a server answers to a seeded series of requests, less times and wording."""
    settings = {"allow_direct": True, "allow_atomic": True}
    raw = await Raw.create(node, max_msgs_per_subject=-1 if history else 1, **settings)
    chance, last, answers = Random(seed), {}, []

    def key():
        return raw.on(f"{chance.choice('abc')}.{chance.choice('xyz')}")

    def pattern():
        return chance.choice((key(), key(), raw.on("a.*"), raw.on("*.y"), raw.on(">"), raw.on("d")))

    def sequence():
        return max(max(last.values(), default=0) + chance.randint(-8, 1), 1)

    def conditions(subject):
        headers = {"Nats-Msg-Id": str(chance.randrange(400))}
        if chance.random() < 0.6:
            headers[EXPECT] = str(last.get(subject, 0) if chance.random() < 0.85 else sequence())
        return headers

    def brief(answer, *names):
        if "error" in answer:
            code = answer["error"]["err_code"]
            return {10164: 10071, 10043: 10057}.get(code, code)  # covey treats these alike
        return {name: answer.get(name) for name in names}

    async def write():
        subject = key()
        answer = await raw.ask(subject, b"one", headers := conditions(subject))
        if "error" not in answer and not answer.get("duplicate"):
            last[subject] = answer["seq"]
        return subject, headers, brief(answer, "seq", "duplicate")

    async def batch():
        subjects, skipped = [key() for _ in range(chance.randint(1, 3))], chance.random() < 0.1
        sent = [
            conditions(subject)
            | {"Nats-Batch-Id": f"b{len(answers)}", "Nats-Batch-Sequence": str(n)}
            for n, subject in enumerate(subjects, 1 + skipped)
        ]
        for subject, headers in zip(subjects[:-1], sent, strict=False):
            raw.connection.publish(subject, b"many", headers=headers)
        answer = await raw.ask(subjects[-1], b"many", sent[-1] | {"Nats-Batch-Commit": "1"})
        if "error" not in answer:
            last.update((s, answer["seq"] - len(subjects) + n) for n, s in enumerate(subjects, 1))
        return subjects, sent, brief(answer, "seq", "count")

    async def get():
        queries = {"last_by_subj": pattern()}, {"next_by_subj": pattern(), "seq": sequence()}
        answer = await raw.api(
            "STREAM.MSG.GET", query := chance.choice((*queries, {"seq": sequence()}))
        )
        if message := answer.get("message"):
            return (
                query,
                brief(message, "subject", "seq", "data"),
                sorted(b64decode(message["hdrs"]).splitlines()),
            )
        return query, brief(answer)

    async def get_directly():
        query = chance.choice(
            (
                {"last_by_subj": pattern()},
                {"multi_last": [key(), pattern()]},
                {"next_by_subj": pattern(), "seq": sequence(), "batch": chance.randint(1, 4)},
                {"multi_last": [key(), pattern()], "up_to_seq": sequence()},
                {"multi_last": [key(), key(), key()], "seq": sequence()},
            )
        )
        raw.send("DIRECT.GET", query)
        replies = [await raw.next()]
        while "last_by_subj" not in query and "Status" not in replies[-1].headers:
            replies.append(await raw.next())
        shown = (
            "Status",
            "Nats-Subject",
            "Nats-Sequence",
            "Nats-Num-Pending",
            "Nats-Last-Sequence",
        )
        return query, [
            (reply.data, *map(reply.headers.get, (*shown, "Nats-Msg-Id"))) for reply in replies
        ]

    async def erase():
        if chance.random() < 0.5:
            query = {"seq": sequence(), "no_erase": True}
            return query, brief(await raw.api("STREAM.MSG.DELETE", query), "success")
        query = {"filter": key(), "seq": max(sequence(), 2)}
        return query, brief(await raw.api("STREAM.PURGE", query), "purged")

    async def describe():
        info = await raw.api("STREAM.INFO", query := {"subjects_filter": pattern()})
        return (
            query,
            info["total"],
            brief(info["state"], "messages", "bytes", "last_seq", "subjects"),
        )

    for _ in range(400):
        ask = chance.choice(
            (write, write, batch, batch, get, get_directly, get_directly, erase, describe)
        )
        answers.append((ask.__name__, *await ask()))
    return answers


@pytest.mark.parametrize("history", [False, True])
def test_the_model_answers_random_requests_as_a_real_server_does(in_memory, on_jetstream, history):
    requests = functools.partial(random_requests, seed=int(history), history=history)
    for model, real in zip(in_memory(requests), on_jetstream(requests), strict=True):
        assert model == real, f"The model says\n{model}\nand the server says\n{real}"
