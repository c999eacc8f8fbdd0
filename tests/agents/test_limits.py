import asyncio
import math
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.agents import ModelAgent
from covey.agents.llm.options import Limits
from covey.agents.llm.rate_limiter import RateLimiter
from covey.protocol import RemoteError
from covey.runtime import FleetConfig, RoleConfig
from covey.runtime.durable.rate_window import LONGEST_REQUEST, RateWindow, Reservation
from tests.agents.provider import Error
from tests.agents.talking import ask
from tests.support import doubt_updates, eventually

moments = st.floats(0, 3)


def most_within(times, seconds):
    return max(sum(start <= other < start + seconds for other in times) for start in times)


@given(st.integers(1, 5), st.integers(1, 3), st.lists(st.tuples(moments, moments), min_size=1))
def test_wherever_requests_arrive_within_their_span_the_limits_hold(most, concurrency, requests):
    limits, window = Limits(most, 2.0, concurrency), RateWindow()
    now, running, arrivals = 0.0, [], []
    for number, (travel, work) in enumerate(requests):
        while wait := window.wait(limits, now=now):
            if running and min(running)[0] <= now + wait:
                end, id = running.pop(running.index(min(running)))
                now = max(now, end)
                window.end(id, limits, now=now)
            else:
                now += wait + 1e-9
            window.forget(now=now)
        window.leases[str(number)] = Reservation("", "", 0, now)
        running.append((now + travel + work, str(number)))
        arrivals.append(now + travel)
        assert len(running) <= concurrency
    assert most_within(arrivals, limits.per - 1e-6) <= most


def test_a_ledger_stays_small_and_gives_up_on_a_lost_clients_request():
    limits, window = Limits(10_000, 60.0), RateWindow()
    for number in range(3000):
        window.leases["a"] = Reservation("", "", 0, 0)
        window.end("a", limits, now=number / 20)
        window.forget(now=number / 20)
    assert len(window.lapses) <= 102 and window.wait(limits, now=150) == 0
    window.leases["lost"] = Reservation("client", "", 0, 0)
    assert window.wait(Limits(concurrency=1), now=150) == math.inf
    assert window.overdue(now=150) == []
    assert window.overdue(now=LONGEST_REQUEST + 1) == ["lost"]


@pytest.mark.parametrize(
    ("replicas", "each", "apart"),
    [(4, 4, False), pytest.param(8, 12, True, marks=pytest.mark.long)],
)
async def test_limits_hold_across_replicas_and_retry_after_pauses_them_all(
    start_fleet, provider, replicas, each, apart
):
    """Replicas that are `apart` are processes. The others still share nothing but the bus."""

    async def rate_limited(request):
        if most_within([r.time for r in provider.requests], 0.3) > 6 or provider.active > 2:
            return Error(400, message="A limit was passed.")
        await asyncio.sleep(0.01)
        return "ok"

    options = {**provider.options, "limits": {"requests": 6, "per": 0.3, "concurrency": 2}}
    role = RoleConfig(run="covey.agents:model_role", replicas=replicas, options=options)
    agents = FleetConfig(agents={"helper": role}) if apart else ModelAgent("helper", **options)
    async with start_fleet(agents, replicas=replicas) as fleet:
        members = [member.id for member in fleet.members("helper")]
        provider.script = rate_limited
        replies = await asyncio.gather(*(ask(fleet, member, "hi") for member in members * each))
        assert {reply.text for reply in replies} == {"ok"}
        assert len(provider.requests) == replicas * each and provider.most_active <= 2

        provider.requests.clear()
        provider.script = [Error(429, {"Retry-After": "1"}), *["ok"] * replicas]
        ledgers = await fleet.stores.open("providers")

        async def is_paused():
            return b"scripted" in (await ledgers.get(">")).value or len(provider.requests) > 1

        first = asyncio.create_task(ask(fleet, members[0], "hi"))
        await eventually(is_paused)
        await asyncio.gather(first, *(ask(fleet, member, "hi") for member in members[1:]))
    refused, *others = provider.requests
    assert len(others) == replicas and min(request.time for request in others) >= refused.time + 1


async def test_a_long_pause_sends_everyone_to_the_fallback_at_once(start_fleet, provider):
    provider.script = [Error(429, {"Retry-After": "600"}), "a", "b"]
    agent = ModelAgent("helper", fallbacks="spare", **provider.options)
    async with start_fleet(agent, replicas=2) as fleet:
        assert [(await ask(fleet, f"helper-{n}", "hi")).text for n in range(2)] == ["a", "b"]
    assert [request.body["model"] for request in provider.requests] == ["scripted", *["spare"] * 2]


async def test_addresses_that_are_secrets_have_ledgers_of_their_own(
    start_fleet, provider, monkeypatch
):
    provider.script, agents = [Error(429, {"Retry-After": "600"}), "ok"], []
    for role in "AB":
        monkeypatch.setenv(f"URL_{role}", f"{provider.url}/{role}")
        agents.append(ModelAgent(role, model="same", base_url=f"${{URL_{role}}}"))
    async with start_fleet(*agents) as fleet:
        with pytest.raises(RemoteError, match="asked for no requests"):
            await ask(fleet, "A", "hi")
        assert (await ask(fleet, "B", "hi")).text == "ok"


async def test_with_no_fleet_limits_hold_in_the_process_and_a_cancel_frees_its_turn(provider):
    provider.script = [asyncio.Future(), "a", "b"]
    limits = {"requests": 1, "per": 0.1, "concurrency": 1}
    agent = ModelAgent("helper", limits=limits, **provider.options)
    hung = asyncio.create_task(agent.ask("hi"))
    await eventually(lambda: provider.requests)
    cancelled = time.monotonic()
    hung.cancel()
    await asyncio.gather(agent.ask("hi"), agent.ask("hi"))
    assert most_within([cancelled, *(request.time for request in provider.requests[1:])], 0.1) == 1


HOLDING_CLIENT = """
import asyncio, sys
from covey.agents.llm.options import Limits
from covey.agents.llm.rate_limiter import RateLimiter
from covey.runtime import connect

async def main():
    async with connect(sys.argv[1], fleet=sys.argv[2]) as fleet:
        limiter = RateLimiter("provider", Limits(concurrency=1), fleet)
        async with limiter.admission("model", 0, lambda seconds: None):
            print("holding", flush=True)
            await asyncio.sleep(120)

asyncio.run(main())
"""


async def test_a_client_keeps_its_turn_while_it_lives_and_loses_it_when_killed(
    start_fleet, provider
):
    async def take_a_turn():
        async with RateLimiter("provider", Limits(concurrency=1), fleet).admission(
            "model", 0, lambda seconds: None
        ):
            pass

    async with start_fleet(ModelAgent("helper", **provider.options)) as fleet:
        arguments = "-c", HOLDING_CLIENT, fleet.url, fleet.name
        client = await asyncio.create_subprocess_exec(
            sys.executable, *arguments, stdout=asyncio.subprocess.PIPE
        )
        try:
            assert await client.stdout.readline() == b"holding\n"
            waiting = asyncio.create_task(take_a_turn())
            assert not (await asyncio.wait([waiting], timeout=0.5))[0]
        finally:
            client.kill()
            await client.wait()
        await asyncio.wait_for(waiting, 20)


@pytest.mark.parametrize("stored", [False, True])
async def test_a_write_in_doubt_neither_fails_a_request_nor_keeps_its_turn(
    start_fleet, provider, monkeypatch, stored
):
    async with start_fleet(ModelAgent("helper", **provider.options)) as fleet:
        limiter, turns = RateLimiter("provider", Limits(concurrency=1), fleet), 0
        with monkeypatch.context() as patch:
            doubt_updates(patch, stored=stored)
            for _ in range(2):
                async with asyncio.timeout(20), limiter.admission("model", 0, lambda _: None):
                    turns += 1
        assert turns == 2
