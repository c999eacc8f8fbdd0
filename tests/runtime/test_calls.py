"""Single calls: payloads, errors, routing and cancellation."""

import asyncio
import contextlib
import contextvars
import gc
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
    InvalidName,
    InvalidPayload,
    LimitExceeded,
    RemoteError,
    UnknownMethod,
    UnknownTarget,
)
from covey.runtime import Agent, Context, connect
from tests.probe import Work, probe
from tests.runtime.handlers import agent_with, collect
from tests.support import eventually


@dataclass
class Plain:
    x: int


class Struct(msgspec.Struct):
    x: int


class Model(pydantic.BaseModel):
    x: int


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


@pytest.mark.parametrize("option", ["key", "idempotency_key"])
async def test_a_key_that_is_not_unicode_fails_only_its_own_call(start_fleet, option):
    async with start_fleet(probe) as fleet:
        with pytest.raises(InvalidName, match="half a character"):
            await fleet.call("probe", "who", **{option: "caf\udce9.txt"})
        assert await fleet.call("probe", "who", **{option: "café.txt"}) == "probe-0"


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


@pytest.mark.parametrize("how", ["call", "gather"])
async def test_a_closed_fleets_refusal_does_not_grow_with_each_use(start_fleet, how):
    agent = Agent("a")
    agent.handler(lambda: 1, name="one")
    async with start_fleet(agent) as fleet:
        pass
    depths = set()
    for _ in range(3):
        with pytest.raises(BusError, match="closed") as refusal:
            await getattr(fleet, how)("a", "one")
        depths.add(len(refusal.traceback))
    assert len(depths) == 1
