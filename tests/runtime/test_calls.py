import asyncio
import contextlib
import contextvars
import gc
import itertools
import sys
import threading
import weakref
from dataclasses import dataclass

import msgspec
import pydantic
import pytest

from covey.protocol import (
    BusError,
    CallTimeout,
    ConfigError,
    CoveyError,
    Deadlock,
    InvalidName,
    InvalidPayload,
    LimitExceeded,
    RemoteError,
    UnknownMethod,
    UnknownTarget,
)
from covey.runtime import Agent, Context, connect
from covey.runtime.calls.call import STREAM_CHUNKS
from covey.runtime.worker import responder
from tests.probe import Work, probe
from tests.support import eventually, probes


@dataclass
class Plain:
    x: int


class Struct(msgspec.Struct):
    x: int


class Model(pydantic.BaseModel):
    x: int


def agent_with(role="a", **handlers):
    agent = Agent(role)
    for name, function in handlers.items():
        agent.handler(function, name=name)
    return agent


async def collect(items):
    return [item async for item in items]


async def test_annotations_validate_payloads_of_each_kind(start_fleet):
    async def plain(value: Plain):
        return Plain(value.x + 1)

    def struct(value: Struct):
        return Struct(value.x + 1)

    async def model(values: list[Model]):
        return Model(x=values[0].x + 1)

    async with start_fleet(agent_with(plain=plain, struct=struct, model=model)) as fleet:
        assert await fleet.call("a", "plain", Plain(1), returns=Plain) == Plain(2)
        assert await fleet.call("a", "struct", {"x": 1}, returns=Struct) == Struct(2)
        assert await fleet.call("a", "model", [Model(x=1)], returns=Model) == Model(x=2)
        with pytest.raises(InvalidPayload, match=r"Expected `int`, got `str` - at `\$.x`"):
            await fleet.call("a", "plain", {"x": "one"})
        with pytest.raises(InvalidPayload, match="not a valid int"):
            await fleet.call("a", "plain", Plain(1), returns=int)


@pytest.mark.parametrize("error", [KeyError("gone"), SystemExit(3), StopIteration("x")])
async def test_a_remote_exception_arrives_whole_and_the_agent_lives(start_fleet, error):
    def explode():
        raise error

    async with start_fleet(agent_with(explode=explode, fine=lambda: 1)) as fleet:
        with pytest.raises(RemoteError) as caught:
            await fleet.call("a", "explode")
        assert type(error).__name__ in caught.value.traceback
        assert "in explode" in caught.value.traceback
        if isinstance(error, KeyError):
            assert (caught.value.type_name, caught.value.message) == ("KeyError", "'gone'")
        assert await fleet.call("a", "fine") == 1


async def test_a_result_that_is_not_json_is_an_error(start_fleet):
    async with start_fleet(agent_with(odd=lambda: object())) as fleet:
        with pytest.raises(RemoteError, match="object has no JSON form"):
            await fleet.call("a", "odd")


async def test_finished_and_failed_calls_leave_nothing_behind(start_fleet):
    async with start_fleet(agent_with(invert=lambda n: 1 / n)) as fleet:
        for number in (0, 1):
            with contextlib.suppress(RemoteError):
                await fleet.call("a", "invert", number)
        await asyncio.sleep(0)
        gc.collect()
        assert not [
            kept for kept in gc.get_objects() if type(kept) is RemoteError and "Zero" in str(kept)
        ]
        assert not fleet.caller.calls


async def test_a_failed_calls_payload_is_freed_without_the_garbage_collector(start_fleet, journal):
    async with start_fleet(probe) as fleet:
        payload = Work(journal.path, 60)
        held = weakref.ref(payload)
        gc.disable()
        try:
            with contextlib.suppress(CallTimeout):
                await fleet.call("probe", "work", payload, timeout=0.01)
            del payload
            await eventually(lambda: held() is None)
        finally:
            gc.enable()


async def test_handlers_that_share_a_task_do_not_share_context_variables(start_fleet):
    user = contextvars.ContextVar("user", default=None)

    async def swap(name: int):
        before = user.get()
        user.set(name)
        return before

    async with start_fleet(agent_with(swap=swap)) as fleet:
        assert await collect(fleet.map("a", "swap", range(100))) == [None] * 100


async def test_unknown_names_fail_at_once_and_list_the_known(start_fleet):
    async with start_fleet(probe) as fleet:
        with pytest.raises(UnknownTarget, match="Did you mean 'probe'"):
            await fleet.call("prob", "echo")
        with pytest.raises(UnknownMethod, match=r"Known: .*echo"):
            await fleet.call("probe", "nothing")
        with pytest.raises(UnknownMethod, match="no reducer 'sum'"):
            await fleet.gather("probe", "who", reduce="sum")
        with pytest.raises(CoveyError, match="Use `stream`"):
            await fleet.call("probe", "count", Work(""))
        with pytest.raises(ConfigError, match="finite"):
            await fleet.call("probe", "echo", timeout=float("nan"))


async def test_a_call_to_a_role_with_no_replica_waits_until_its_timeout(start_fleet):
    async with start_fleet(probe, replicas=0) as fleet:
        with pytest.raises(CallTimeout, match="no replica ready"):
            await fleet.call("probe", "echo", timeout=0.1)
        waiting = asyncio.ensure_future(fleet.call("probe", "echo", "hello"))
        async with start_fleet(probe, name=fleet.name):
            assert await waiting == "hello"


async def test_calls_avoid_a_replica_that_another_caller_keeps_busy(start_fleet, journal):
    async with start_fleet(probe, replicas=3) as fleet:
        slow = Work(journal.path, 60)
        busy = [asyncio.ensure_future(fleet.call(f"probe-{n}", "work", slow)) for n in (0, 1)]
        await journal.wait("start", 2)
        assert {await fleet.call("probe", "who") for _ in range(6)} == {"probe-2"}
        async with connect(fleet.url, fleet=fleet.name) as other:
            assert {await other.call("probe", "who") for _ in range(6)} == {"probe-2"}
        for call in busy:
            call.cancel()


async def test_a_key_pins_calls_to_one_replica_for_every_caller(start_fleet):
    async with start_fleet(probe, replicas=3) as fleet:
        homes = {key: await fleet.call("probe", "who", key=key) for key in map(str, range(30))}
        async with connect(fleet.url, fleet=fleet.name) as other:
            assert {key: await other.call("probe", "who", key=key) for key in homes} == homes
        assert len(set(homes.values())) == 3


@pytest.mark.parametrize("how", ["timeout", "cancel", "close"])
async def test_giving_up_reaches_nested_handlers(start_fleet, journal, how):
    order = ["probe-1", Work(journal.path, until="/never")]
    async with start_fleet(probe, replicas=2, topology="star") as fleet:
        async with connect(fleet.url, fleet=fleet.name) as client:
            timeout = 1.5 if how == "timeout" else None
            call = asyncio.ensure_future(
                client.call("probe-0", "work_through", order, timeout=timeout)
            )
            await journal.wait("start")
            if how == "cancel":
                call.cancel()
            if how != "close":
                await asyncio.wait([call])
        error = {"timeout": CallTimeout, "cancel": asyncio.CancelledError, "close": BusError}[how]
        with pytest.raises(error):
            await call
        assert (await journal.wait("cancelled"))[0]["member"] == "probe-1"


async def test_a_plain_handler_runs_in_a_thread_and_can_call_the_fleet(start_fleet):
    def outer(ctx: Context):
        return [threading.current_thread().name, ctx.blocking.call("probe", "echo", 7)]

    async with start_fleet(agent_with(outer=outer), probe) as fleet:
        thread, echoed = await fleet.call("a", "outer")
        assert thread.startswith("covey-handler") and echoed == 7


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


async def test_an_object_in_place_of_its_name_says_so(start_fleet):
    async with start_fleet(probe) as fleet:
        for mistake in (
            fleet.call(probe, "echo"),
            fleet.call(["probe"], "echo"),
            fleet.gather(["probe"], "echo"),
            fleet.call("probe", collect),
            fleet.gather("probe", "echo", reduce=collect),
        ):
            with pytest.raises(InvalidName):
                await mistake
        for ask in (fleet.call, fleet.gather):
            with pytest.raises(ConfigError, match="finite number of seconds"):
                await ask("probe", "echo", timeout="5")


async def test_raw_json_may_span_lines(start_fleet):
    numbers = list(range(300_000))
    async with start_fleet(probe) as fleet:
        pretty = msgspec.Raw(msgspec.json.format(msgspec.json.encode(numbers)))
        assert await fleet.call("probe", "echo", pretty, timeout=30) == numbers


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


async def test_a_replica_has_its_own_state_and_no_work_before_it_is_ready(start_fleet):
    agent, go, stopped = Agent("a"), asyncio.Event(), []

    @agent.on_start
    async def prepare(ctx):
        await go.wait()
        ctx.state.calls = 0

    @agent.handler
    async def bump(ctx):
        ctx.state.calls += 1
        return ctx.state.calls

    @agent.on_stop
    def record(ctx):
        stopped.append(ctx.state.calls)

    async with start_fleet(agent, replicas=0) as fleet:
        opening = start_fleet(agent, replicas=2, name=fleet.name)
        entering = asyncio.ensure_future(opening.__aenter__())
        await eventually(lambda: [m.state for m in fleet.members()] == ["starting"])
        early = asyncio.ensure_future(fleet.call("a-0", "bump"))
        await asyncio.sleep(0.05)
        go.set()
        await entering
        assert [await early, await fleet.call("a-0", "bump")] == [1, 2]
        await opening.__aexit__()
    assert sorted(stopped) == [0, 2]


async def test_a_call_back_into_a_full_agent_names_the_cycle(start_fleet):
    async def hop(route: list[str], ctx: Context):
        return route and await ctx.fleet.call(route[0], "hop", route[1:])

    roles = [agent_with(role, hop=hop) for role in "ab"]
    async with start_fleet(*roles, concurrency=1) as fleet:
        with pytest.raises(RemoteError, match=r"Deadlock.*a-0 -> b-0 -> a-0"):
            await fleet.call("a", "hop", ["b", "a"])
        assert await fleet.call("a", "hop", ["b"]) == []


async def test_two_calls_that_cross_deadlock_and_say_so(start_fleet):
    both = asyncio.Barrier(2)

    async def cross(other: str, ctx: Context):
        await both.wait()
        try:
            return await ctx.fleet.call(other, "fine")
        except Deadlock as error:
            return str(error)

    roles = [agent_with(role, cross=cross, fine=lambda: "fine") for role in "ab"]
    async with start_fleet(*roles, concurrency=1) as fleet:
        outcomes = await asyncio.gather(
            fleet.call("a", "cross", "b"), fleet.call("b", "cross", "a")
        )
    assert any("a-0 -> b-0" in outcome for outcome in outcomes)


async def test_waiting_on_a_slow_agent_is_no_deadlock(start_fleet, journal):
    async def ask(ctx: Context):
        return await ctx.fleet.call("probe", "work", Work(journal.path, 0.6))

    async def ask_twice(ctx: Context):
        return await asyncio.gather(ctx.fleet.call("b", "ask"), ctx.fleet.call("b", "ask"))

    roles = agent_with("a", twice=ask_twice), agent_with("b", ask=ask), probe
    async with start_fleet(*roles, concurrency=1) as fleet:
        assert len(await fleet.call("a", "twice")) == 2


async def test_endless_recursion_stops_at_the_depth_limit(start_fleet):
    async def again(ctx: Context):
        return await ctx.fleet.call("a", "again")

    async with start_fleet(agent_with(again=again), concurrency=100) as fleet:
        with pytest.raises(RemoteError, match="depth of nested calls is 65; the limit is 64"):
            await fleet.call("a", "again")


async def test_overload_waits_at_the_callers_and_nothing_is_lost(start_fleet, monkeypatch):
    monkeypatch.setattr(responder, "MOST_QUEUED", 2)
    gate, runs, loads = asyncio.Event(), [], []

    async def gated(number: int, ctx: Context):
        await gate.wait()
        runs.append(number)
        return number

    async with start_fleet(agent_with(gated=gated), concurrency=4) as fleet:
        async with contextlib.AsyncExitStack() as exits:
            opening = (connect(fleet.url, fleet=fleet.name) for _ in range(4))
            clients = [await exits.enter_async_context(client) for client in opening]
            calls = asyncio.gather(*(clients[n % 4].call("a", "gated", n) for n in range(200)))
            await asyncio.sleep(0.2)
            waits = await fleet.command("a-0", "waits", timeout=10)
            loads += [len(waits["running"]), len(waits["queued"])]
            gate.set()
            assert await calls == list(range(200))
    assert loads[0] <= 4 and loads[1] <= 2 and sorted(runs) == list(range(200))


async def test_calls_that_were_given_up_do_not_pile_up_before_a_blocked_agent(
    start_fleet, journal, monkeypatch
):
    monkeypatch.setattr("covey.runtime.calls.balance.MOST_BYTES", 10_000)
    async with start_fleet(probes(1)) as fleet:
        blocked = asyncio.ensure_future(fleet.call("probe", "block_loop", Work(journal.path, 1)))
        await journal.wait("start")
        sent = []
        fleet.node.links.tap = lambda source, target, envelopes: sent.extend(
            envelope for envelope in envelopes if envelope.method == "echo" and not blocked.done()
        )
        for _ in range(20):
            with contextlib.suppress(CallTimeout):
                await fleet.call("probe", "echo", "x" * 4000, timeout=0.005)
        assert len(sent) <= 3
        await blocked
        assert await fleet.call("probe", "echo", 1, timeout=30) == 1


async def test_a_large_payload_passes_through_a_hub_and_a_huge_one_is_refused(start_fleet):
    text = "".join(map(str, range(1000))) * 7000
    assert len(text) > 20_000_000
    async with start_fleet(probe, replicas=2, topology="star") as fleet:
        calls = [fleet.call("probe-1", "echo", payload) for payload in (1, text, 2)]
        assert await asyncio.gather(*calls) == [1, text, 2]
        with pytest.raises(LimitExceeded, match="limit is 67,108,864"):
            await fleet.call("probe", "echo", text * 4)


def test_the_blocking_client_needs_no_event_loop(start_fleet, journal):
    with start_fleet(probe, replicas=2) as fleet:
        assert fleet.call("probe", "echo", 1) == 1
        assert sum(fleet.stream("probe", "count", Work(journal.path))) == sum(range(2000))
        twice = fleet.map("probe", "echo", fleet.map("probe", "echo", iter(range(50))))
        assert list(twice) == list(range(50))
        assert fleet.broadcast("news", Work(journal.path)) == ["probe-0", "probe-1"]
        assert sorted(fleet.gather("probe", "who").answers) == [m.id for m in fleet.members()]
    with pytest.raises(ConfigError, match="inside its `with` block"):
        fleet.call("probe", "echo")


async def test_the_blocking_client_works_inside_a_running_loop_as_in_a_notebook(start_fleet):
    with start_fleet(probe) as fleet:
        assert fleet.call("probe", "echo", sys.version) == sys.version


def test_a_signature_that_cannot_be_served_says_what_to_do():
    with pytest.raises(ConfigError, match="Put the values in one dataclass"):
        agent_with(add=lambda a, b: a + b).check()
