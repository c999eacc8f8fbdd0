"""Calls with many results: streams, `map` and `gather`."""

import asyncio
import contextlib
import itertools

import pytest

from covey.protocol import CallTimeout, InvalidPayload, RemoteError
from covey.runtime import Context
from covey.runtime.calls.call import STREAM_CHUNKS
from tests.probe import Work, probe
from tests.runtime.handlers import agent_with, collect
from tests.runtime.unruly import FAULTS


async def test_a_stream_runs_only_a_little_ahead_of_its_reader(start_fleet):
    made, closed = [], asyncio.Event()

    async def numbers():
        try:
            for number in itertools.count():
                made.append(number)
                yield number
        finally:
            closed.set()

    async with start_fleet(agent_with(numbers=numbers)) as fleet:
        async with contextlib.aclosing(fleet.stream("a", "numbers")) as stream:
            assert [await anext(stream) for _ in range(2000)] == list(range(2000))
            await asyncio.sleep(0.1)
            assert len(made) <= 2000 + STREAM_CHUNKS
        await closed.wait()


async def test_a_streams_error_comes_after_its_chunks(start_fleet):
    def two_then_fail():
        yield from (1, 2)
        raise ValueError("three")

    seen = []
    async with start_fleet(agent_with(chunks=two_then_fail, one=lambda: 1)) as fleet:
        with pytest.raises(RemoteError, match="ValueError: three"):
            async for chunk in fleet.stream("a", "chunks"):
                seen.append(chunk)
        assert seen == [1, 2]
        assert await collect(fleet.stream("a", "one")) == [1]


async def test_map_is_lazy_bounded_and_in_order(start_fleet):
    async def jitter(number: int):
        await asyncio.sleep(number % 3 / 500)
        return number

    source = itertools.count()
    async with start_fleet(agent_with(jitter=jitter), replicas=2) as fleet:
        async with contextlib.aclosing(fleet.map("a", "jitter", source, limit=10)) as results:
            assert [await anext(results) for _ in range(100)] == list(range(100))
        assert next(source) <= 110
        assert await collect(fleet.map("a", "jitter", range(500))) == list(range(500))
        assert await collect(fleet.map("a", "jitter", [])) == []


async def test_a_mapped_calls_time_runs_from_its_turn(start_fleet, journal):
    async with start_fleet(probe, concurrency=1) as fleet:
        naps = [Work(journal.path, 0.1)] * 15
        assert len(await collect(fleet.map("probe", "work", naps, timeout=1, limit=15))) == 15
        with pytest.raises(CallTimeout):
            await collect(fleet.map("probe", "work", [Work(journal.path, 60)] * 2, timeout=0.05))


async def test_map_yields_the_error_of_a_payload_that_cannot_be_sent(start_fleet):
    async with start_fleet(probe) as fleet:
        results = fleet.map("probe", "echo", [1, float("nan"), 3], return_exceptions=True)
        first, error, last = await collect(results)
        assert (first, type(error), last) == (1, InvalidPayload, 3)


async def test_map_reads_few_large_payloads_ahead(start_fleet, monkeypatch):
    for module in ("balance", "mapping"):
        monkeypatch.setattr(f"covey.runtime.calls.{module}.MOST_BYTES", 10_000)
    read = []
    payloads = (read.append(n) or "x" * 4000 for n in range(50))
    async with start_fleet(probe) as fleet:
        ahead = [len(read) async for _ in fleet.map("probe", "echo", payloads)]
    assert len(ahead) == 50 and ahead[0] <= 4


async def test_map_yields_results_while_its_source_waits(start_fleet):
    answered = asyncio.Event()

    async def source():
        yield 1
        await answered.wait()
        yield 0
        yield 2
        raise OSError("the source broke")

    seen = []
    async with start_fleet(agent_with(invert=lambda n: 1 / n)) as fleet:
        with pytest.raises(OSError, match="source broke"):
            async for result in fleet.map("a", "invert", source(), return_exceptions=True):
                seen.append(result)
                answered.set()
    assert seen[::2] == [1, 0.5] and seen[1].type_name == "ZeroDivisionError"


@pytest.mark.parametrize("topology", ["mesh", "hierarchical"])
@pytest.mark.parametrize("reduce", ["", "add"])
async def test_gather_names_who_did_not_answer(start_fleet, topology, reduce):
    async def answer(ctx: Context):
        if ctx.fleet.id == "a-1":
            raise ValueError("no")
        await asyncio.sleep(60 * (ctx.fleet.id == "a-5"))
        return 1

    agent = agent_with(answer=answer)
    agent.reducer(lambda a, b: a + b, name="add")
    async with start_fleet(agent, replicas=7, topology=topology) as fleet:
        gathered = await fleet.gather("a", "answer", reduce=reduce, timeout=2)
    assert {id: type(error) for id, error in gathered.missing.items()} == {
        "a-1": RemoteError,
        "a-5": CallTimeout,
    }
    assert gathered.contributors == ("a-0", "a-2", "a-3", "a-4", "a-6")
    assert (gathered.value if reduce else sum(gathered.answers.values())) == 5


@pytest.mark.parametrize("topology", ["mesh", "star"])
async def test_any_fault_in_a_reducer_fails_only_its_gather(start_fleet, topology):
    async def echo(kind: str):
        return kind

    def merge(kind, _):
        raise FAULTS[kind]

    agent = agent_with(echo=echo)
    agent.reducer(merge)
    async with start_fleet(agent, replicas=3, topology=topology) as fleet:
        for kind in FAULTS:
            with pytest.raises(RemoteError) as raised:
                await fleet.gather("a", "echo", kind, reduce="merge", timeout=10)
            assert raised.value.type_name == kind
        assert len((await fleet.gather("a", "echo", "well")).contributors) == 3
