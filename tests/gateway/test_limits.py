import asyncio
import contextlib
import json

import httpx
import pytest

from covey.gateway import metrics
from covey.gateway.settings import MAX_HEAD
from covey.runtime.bus import jetstream
from covey.runtime.bus.nats_transport import nats_client
from tests.gateway.test_runs import start
from tests.gateway.visitors import client, listening, refusal, token, visiting
from tests.support import eventually, node_behind


@contextlib.asynccontextmanager
async def connection(http, sent=""):
    reader, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
    writer.write(sent.encode())
    try:
        yield reader
    finally:
        writer.transport.abort()


def head(line, *headers):
    return "\r\n".join(
        [f"{line} HTTP/1.1", f"authorization: Bearer {token('ada')}", *headers, "\r\n"]
    )


async def status_and_type(reader):
    answer = await reader.readuntil(b"}}")
    return int(answer.split()[1]), json.loads(answer.partition(b"\r\n\r\n")[2])["error"]["type"]


async def test_a_body_or_head_past_its_limit_is_refused_without_being_read(fleet):
    async def in_pieces():
        for _ in range(20):
            yield b"1" * 100

    async with visiting(fleet, max_body=1000) as http:
        assert (await http.post("/v1/call/desk/echo", json="x" * 998)).is_success
        for content in (b"1" * 1001, in_pieces(), b"1" * 1_000_000):
            response = await http.post("/v1/call/desk/echo", content=content)
            assert refusal(response) == (413, "LimitExceeded") and "1,000." in response.text
        promised = head("POST /v1/call/desk/echo", f"content-length: {10**12}")
        async with connection(http, promised) as reader:
            assert await status_and_type(reader) == (413, "LimitExceeded")
        fits = MAX_HEAD - len(head("GET /healthz", "long: "))
        async with connection(http, head("GET /healthz", "long: " + "x" * fits)) as reader:
            assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
        for size in (fits + 1, 1_000_000):
            async with connection(http, head("GET /healthz", "long: " + "x" * size)) as reader:
                assert await status_and_type(reader) == (431, "LimitExceeded")


async def test_requests_that_are_odd_as_http_get_their_answer_or_a_refusal(http):
    def echo(*headers):
        return head("POST /v1/call/desk/echo", "content-length: 2", *headers) + "42"

    chunked = head("POST /v1/call/desk/echo", "transfer-encoding: chunked")
    for sent in [
        echo("connection: upgrade", "upgrade: h2c"),
        echo("expect: 100-continue"),
        echo().replace("HTTP/1.1", "HTTP/1.0"),
        chunked + "1\r\n4\r\n1\r\n2\r\n0\r\n\r\n",
    ]:
        async with connection(http, sent) as reader:
            assert b"HTTP/1.1 200" in await reader.readuntil(b"\r\n\r\n42")
    async with connection(http, echo() * 3) as reader:  # the client sends the rest again
        answer = await reader.read()
        assert answer.count(b"HTTP/1.1") == 1 and b"connection: close" in answer
    for sent in ("\x16\x03\x01 hello\r\n\r\n", echo("content-length: 3"), chunked + "oops\r\n"):
        async with connection(http, sent) as reader:
            assert await status_and_type(reader) == (400, "Refusal")
    async with connection(http, head("CONNECT /")) as reader:
        assert await status_and_type(reader) == (405, "WrongMethod")
    for path in ("/v1/fleet", "/console/main.js"):
        response = await http.head(path)
        assert (response.status_code, response.content) == (200, b"")
    for body in ('"é"'.encode("latin-1"), '"a"'.encode("utf-16")):
        assert refusal(await http.post("/v1/call/desk/echo", content=body))[0] == 422


async def test_a_connection_past_the_limit_is_told_so_and_room_comes_back(fleet):
    async with visiting(fleet, max_connections=2) as http:
        async with connection(http), connection(http, head("GET /healthz")) as last:
            assert await last.readline() == b"HTTP/1.1 200 OK\r\n"
            assert refusal(await http.get("/healthz")) == (503, "Unavailable")

        async def is_served():
            return (await http.get("/healthz")).is_success

        await eventually(is_served)


async def test_a_client_that_never_finishes_its_request_is_cut_off(fleet):
    unfinished = ["", "GET /healthz HT", head("POST /v1/call/desk/echo", "content-length: 9") + "1"]
    async with visiting(fleet, patience=0.05) as http:
        for sent in unfinished:
            async with connection(http, sent) as reader:
                with contextlib.suppress(ConnectionError):
                    assert await reader.read() == b""
        # One that was answered and then stays idle is closed too, but is not counted.
        async with connection(http, head("GET /healthz")) as reader:
            assert (await reader.read()).startswith(b"HTTP/1.1 200")
    assert fleet.stats.table[metrics.CUT_OFF]["patience",] == [3]


async def test_a_reader_that_stops_reading_stalls_nobody_and_is_cut_off(fleet, signs):
    async with visiting(fleet, patience=0.4, keep_alive=0.05) as http:
        quiet = await start(http, item="tea", ticks=2) + "/events"
        async with http.stream("GET", quiet) as patient:
            async with connection(http, head("POST /v1/stream/desk/flood")) as reader:
                await reader.readuntil(b"event: chunk")
                async with client(http.base_url) as other:
                    assert (await other.post("/v1/call/desk/echo", json=1)).json() == 1
                await signs["flood ended"].wait()
            signs["halfway"].set()
            text = (await patient.aread()).decode()
    assert "\n:\n" in text and ":\n\n" not in text and "event: end" in text


async def test_readers_that_vanish_leave_nothing_behind(fleet, http, signs):
    url = await start(http, item="tea", ticks=2) + "/events"
    node, streams = node_behind(fleet), fleet.stats.table[metrics.STREAMS]

    def subscriptions():
        """All but the one for erasures, which a store keeps from its first watch on."""
        subjects = [s.subject for s in nats_client(node.connection.transport)._subs.values()]
        return {subject for subject in subjects if "~erased" not in subject}

    before = subscriptions()
    async with contextlib.AsyncExitStack() as stack:
        for sent in [head(f"GET {url}")] * 20 + [head("POST /v1/stream/desk/flood")]:
            await (await stack.enter_async_context(connection(http, sent))).readuntil(b"event: ")
        assert streams[()] == [21]

    async def has_no_consumer():
        info = await jetstream.api(
            node.connection, f"STREAM.INFO.{node.subjects.stream('threads')}"
        )
        return not info["state"]["consumer_count"]

    await eventually(lambda: streams[()] == [0] and signs["flood ended"].is_set())
    await eventually(has_no_consumer)
    await eventually(lambda: subscriptions() == before and not fleet.caller.calls)
    signs["halfway"].set()
    assert (await http.get(url.removesuffix("/events"))).json()["status"] == "done"


async def test_a_closing_gateway_lets_calls_finish_for_a_while_then_says_so(fleet, signs):
    gateway = visiting(fleet, grace=1)
    async with client((await gateway.__aenter__()).base_url) as http:
        quick, slow = (
            asyncio.create_task(http.post("/v1/call/desk/hold", json=name)) for name in "ab"
        )
        await asyncio.gather(signs["a began"].wait(), signs["b began"].wait())
        async with listening(http, "POST", "/v1/stream/desk/hold", json="c") as events:
            closing = asyncio.create_task(gateway.__aexit__(None, None, None))
            assert (await anext(events)).event == "error"
        signs["a"].set()
        assert (await quick).json() == "a"
        assert refusal(await slow) == (503, "Unavailable")
        await closing
        with pytest.raises(httpx.TransportError):
            await http.get("/healthz")
