"""Bytes and arrays: beside the JSON in calls, inside it wherever they are stored."""

import asyncio
import base64
import json
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, TypedDict
from zoneinfo import ZoneInfo

import msgspec
import numpy as np
import pytest
from msgspec import Raw
from numpy.typing import NDArray

from covey.protocol import InvalidPayload, decode, encode
from covey.protocol.payloads import encode_for_bus
from covey.runtime import Agent
from covey.topologies import Mesh, Star
from covey.workflows import START, JetStreamSaver, StateGraph

LONG = bytes(range(256)) * 200
GRID = np.arange(20_000, dtype="<f4").reshape(100, 200)
Bounded = dict[str, Annotated[bytes, msgspec.Meta(min_length=100)]]


@dataclass
class Scan:
    name: str
    image: bytes
    grid: np.ndarray | None = None


@dataclass
class Measured:
    image: bytes

    def __post_init__(self):
        self.size = len(self.image)


def same(one, other):
    return (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())


@pytest.mark.parametrize(
    "kind",
    [Any, Raw, Measured, dict[str, bytes], dict[str, bytearray], dict[str, str], Bounded],
)
def test_bytes_beside_the_json_read_as_they_would_inside_it(kind):
    packed = encode_for_bus(value := {"image": LONG})
    assert len(packed) < len(LONG) + 100
    assert decode(packed, kind) == decode(encode(value), kind)
    assert decode(packed, Measured).size == len(LONG)


def test_a_value_that_reads_like_a_token_is_kept():
    value = [LONG, b"covey-buffer000000"]
    assert decode(encode_for_bus(value), list[bytes]) == value


@pytest.mark.parametrize(
    "array",
    [
        *(GRID, GRID.T, GRID[::2, 1], GRID.astype(">c8"), np.array(3), np.empty((0, 2))),
        *(np.array([np.nan]), np.array(["a", "bc"]), np.array(["2020-01-01"], "M8[D]")),
    ],
)
def test_an_array_arrives_whole_and_writable(array):
    for data in encode_for_bus(array), encode(array, whole=True):
        assert same(back := decode(data), array) and back.flags.writeable
        assert same(decode(data, np.ndarray), array)
        outside = bytes(decode(data, Raw))
        assert json.loads(outside) == json.loads(encode(array))
        assert same(decode(outside, np.ndarray), array)


def test_what_an_array_cannot_carry_is_refused():
    for value in np.array([object()]), np.ma.array([1], mask=[1]), np.zeros(1, "i4,i4"):
        with pytest.raises(InvalidPayload, match="no JSON form"):
            encode_for_bus(value)
    assert same(decode(b"[[1, 2]]", NDArray[np.float32]), np.array([[1, 2]], "f4"))
    for data, kind in [
        (encode_for_bus(GRID), NDArray[np.int8]),
        (encode_for_bus(GRID), str),
        (encode_for_bus(GRID)[:-1], Any),
        (b"[1.5]", NDArray[np.int8]),
        (b'[1, "a"]', np.ndarray),
        (b'{"dtype": "O", "shape": [1], "data": "AAAAAAAAAAA="}', np.ndarray),
    ]:
        with pytest.raises(InvalidPayload):
            decode(data, kind)


def test_a_record_that_was_flat_is_still_checked():
    assert encode_for_bus(Scan("a", None)) == encode(Scan("a", None))
    with pytest.raises(InvalidPayload, match="nan"):
        encode_for_bus(Scan("a", float("nan")))
    with pytest.raises(InvalidPayload, match="keys"):
        encode_for_bus({1: "a", "1": "b"})
    assert decode(encode_for_bus({"a": "\ud800"})) == {"a": "\ud800"}


class Grids(TypedDict):
    grid: np.ndarray


async def check_checkpoint(fleet):
    builder = StateGraph(Grids).add_node("double", lambda state: {"grid": state["grid"] * 2})
    graph = builder.add_edge(START, "double").compile(checkpointer=JetStreamSaver(fleet))
    await graph.ainvoke({"grid": GRID}, config := {"configurable": {"thread_id": "t"}})
    assert same((await graph.aget_state(config)).values["grid"], GRID * 2)


@pytest.mark.parametrize("topology", [Mesh(), Star(hub="scans")], ids=["mesh", "star"])
async def test_buffers_travel_through_every_interface(start_fleet, topology):
    agent = Agent("scans")

    @agent.handler
    async def echo(scan: Scan) -> Scan:
        return scan

    @agent.handler
    async def twice(scan: Scan):
        yield scan.image
        yield scan.image

    @agent.reducer
    async def first(one: Scan, other: Scan) -> Scan:
        return one

    scan, small = Scan("a", LONG * 50, GRID), Scan("b", LONG, GRID)
    async with start_fleet(agent, replicas=3, topology=topology) as fleet:
        back = await fleet.call("scans-2", "echo", scan, returns=Scan)
        assert back.image == scan.image and same(back.grid, GRID)
        stored = await (await fleet.submit("scans", "echo", small, returns=Scan)).result()
        merged = await fleet.gather("scans", "echo", small, reduce="first", returns=Scan)
        each = await fleet.gather("scans", "echo", small, returns=Scan)
        for back in stored, merged.value, *each.answers.values():
            assert back.image == LONG and same(back.grid, GRID)
        assert [c async for c in fleet.stream("scans", "twice", small, returns=bytes)] == [LONG] * 2
        outside = json.loads(bytes(await fleet.call("scans", "echo", small, returns=Raw)))
        assert base64.b64decode(outside["image"]) == LONG and outside["grid"]["shape"] == [100, 200]
        await check_checkpoint(fleet)
        # A hub passes a batch on unread, and a large call keeps its place among the others.
        sent = [Scan(str(n), LONG if n % 20 == 19 else b"") for n in range(60)]
        calls = (fleet.call("scans-2", "echo", one, returns=Scan) for one in sent)
        assert await asyncio.gather(*calls) == sent


@pytest.mark.parametrize("topology", ["mesh", "star"])
async def test_a_reduced_gather_keeps_arrays_and_time_zones(start_fleet, topology):
    agent, noon = Agent("a"), datetime(2026, 7, 1, 12, tzinfo=ZoneInfo("Europe/Berlin"))
    agent.handler(lambda: GRID, name="grid")
    agent.handler(lambda: noon, name="when")

    @agent.reducer
    async def add(one, other):
        return one + other

    @agent.reducer
    async def latest(one: datetime, other: datetime):
        return max(one, other)

    async with start_fleet(agent, replicas=3, topology=topology) as fleet:
        when = await fleet.gather("a", "when", reduce="latest", returns=datetime)
        assert when.value == noon and when.value.tzinfo == noon.tzinfo
        assert same((await fleet.gather("a", "grid", reduce="add")).value, GRID * 3)
