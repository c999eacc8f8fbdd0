"""Scaling, draining and rolling real processes while they work."""

import asyncio
import contextlib

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from covey.cli.main import main
from covey.protocol import ConfigError, LaunchError, UnknownTarget
from covey.runtime import Agent, launch
from covey.runtime.launcher import launcher
from covey.runtime.membership.scaling import spread
from tests.probe import Work
from tests.support import eventually, is_running, member, node_behind, probes

FLEET = """
topology = "star"
[agents.greeter]
run = "greeters:greeter"
replicas = 2
options = {{ word = "{word}" }}
"""
CODE = """
import asyncio
from covey.runtime import Agent, Context

def greeter(options):
    agent = Agent("greeter")

    @agent.handler(at_most_once=True)  # so that a call which had to move would fail
    async def greet():
        await asyncio.sleep(0.02)
        return options["word"]
{more}
    return agent
"""
WAVES = """
    @agent.handler
    async def wave():
        return "waved"
"""
STARTS = """
    @agent.on_start
    async def start(ctx: Context):
        {}
"""


@pytest.fixture
def deploy(tmp_path):
    def write(more="", word="hello"):
        (tmp_path / "fleet.toml").write_text(FLEET.format(word=word))
        (tmp_path / "greeters.py").write_text(CODE.format(more=more))
        return tmp_path / "fleet.toml"

    return write


@contextlib.asynccontextmanager
async def load(fleet):
    """Calls and tasks go on throughout the block, and any failure fails it."""
    answers, going = [], True

    async def keep_calling():
        while going:
            answers.append(await fleet.call("greeter", "greet", timeout=20))

    async def keep_submitting():
        while going:
            answers.append(await (await fleet.submit("greeter", "greet", retries=0)).result(20))

    callers = asyncio.gather(*(work() for work in [keep_calling, keep_submitting] * 4))
    try:
        yield answers
    finally:
        going = False
        await callers


def ready(fleet):
    return [m.id for m in fleet.members() if m.state == "ready"]


def versions(fleet):
    return {m.id: m.code_version for m in fleet.members()}


async def test_changed_code_and_settings_roll_out_under_load_with_no_failed_call(deploy):
    async with launch(deploy()) as fleet, load(fleet) as answers:
        before, serving = versions(fleet), []
        node_behind(fleet).registry.on_change(lambda _: serving.append(len(ready(fleet))))
        deploy(WAVES, word="hi")
        roll = asyncio.ensure_future(fleet.restart("greeter"))
        await eventually(lambda: any("wave" in m.methods for m in fleet.members()))
        with pytest.raises(LaunchError, match="is being"):
            await fleet.scale("greeter", 5)
        while not roll.done():  # old replicas lack this method, and never get it
            assert await fleet.call("greeter", "wave") == "waved"
            await asyncio.sleep(0.01)
        await roll
        after = versions(fleet)
        assert after.keys() == before.keys() and len({*before.values(), *after.values()}) == 2
        assert min(serving) == 2
        assert await fleet.call("greeter", "greet") == "hi"
    assert set(answers) == {"hello", "hi"}


@pytest.mark.heavy
async def test_an_unready_replica_halts_the_roll_and_the_rest_go_on_serving(start_fleet, deploy):
    async with start_fleet(deploy()) as fleet, load(fleet):
        before = fleet.members()
        deploy("    (")
        with pytest.raises(LaunchError, match=r"(?s)halted with 0 of 2.*SyntaxError"):
            await fleet.restart("greeter")
        deploy(STARTS.format("await asyncio.sleep(1000)"))
        with pytest.raises(LaunchError, match=r"halted with 0 of 2.*not ready within 0.5 s"):
            await fleet.restart("greeter", ready_within=0.5)
        with pytest.raises(LaunchError, match="not ready"):
            await fleet.scale("greeter", 3, ready_within=0.1)
        assert fleet.members() == before
        deploy(STARTS.format("assert ctx.fleet.id != 'greeter-0', 'unlucky'"))
        with pytest.raises(LaunchError, match=r"(?s)halted.*unlucky"):
            await fleet.restart("greeter")
        assert [m.id for m in fleet.members()] == ready(fleet) == ["greeter-1", "greeter-2"]


async def test_a_drained_member_finishes_its_work_takes_no_more_and_stays_away(
    start_fleet, journal, tmp_path
):
    async with start_fleet(probes(2)) as fleet:
        held = Work(journal.path, until=str(tmp_path / "release"))
        call = asyncio.ensure_future(fleet.call("probe-0", "work", held))
        await journal.wait("start")
        pid, steps = member(fleet, "probe-0").pid, []
        drain = asyncio.ensure_future(fleet.drain("probe-0", report=steps.append))
        await eventually(lambda: member(fleet, "probe-0").state == "draining")
        assert {await fleet.call("probe", "who") for _ in range(4)} == {"probe-1"}
        (tmp_path / "release").touch()
        await drain
        assert await call == {"member": "probe-0", "attempt": 1}
        assert steps == ["probe-0 is draining", "probe-0 has stopped"]
        assert ready(fleet) == ["probe-1"] and not is_running(pid)
        await fleet.drain("probe-0")
        with pytest.raises(ConfigError, match=r"Name a member \(probe-1\)"):
            await fleet.drain("probe")
        with pytest.raises(UnknownTarget, match="probe-1"):
            await fleet.drain("probe-7")


async def test_a_draining_member_stays_until_a_slow_hub_has_passed_its_answers_on(
    start_fleet, journal, held, release
):
    async with start_fleet(probes(2, topology="star")) as fleet:
        call = asyncio.ensure_future(fleet.call("probe-1", "work_once", held, timeout=30))
        await journal.wait("start")
        blocked = asyncio.ensure_future(fleet.call("probe-0", "block_loop", Work(journal.path, 2)))
        await journal.wait("start", 2)
        release()
        await asyncio.gather(fleet.drain("probe-1"), blocked)
        assert await call == {"member": "probe-1", "attempt": 1}


async def test_a_role_scales_across_its_launchers_down_to_none_and_back(start_fleet):
    async with start_fleet(probes(0)) as fleet, start_fleet(probes(0), name=fleet.name):
        await fleet.scale("probe", 3)
        assert ready(fleet) == ["probe-0", "probe-1", "probe-2"]
        assert len({m.launcher for m in fleet.members()}) == 2
        await fleet.scale("probe", 0)
        assert fleet.members() == []
        waiting = asyncio.ensure_future(fleet.call("probe", "who"))
        await fleet.scale("probe", 1)
        assert await waiting == "probe-0"
        with pytest.raises(ConfigError, match="0 to 1000"):
            await fleet.scale("probe", -1)
        with pytest.raises(UnknownTarget, match="Did you mean 'probe'"):
            await fleet.restart("prob")


async def test_replicas_load_in_turn_but_their_hooks_may_wait_for_later_ones(
    start_fleet, deploy, monkeypatch, tmp_path
):
    monkeypatch.setattr(launcher, "LOADING_AT_ONCE", 1)
    hook = STARTS.format("while len(ctx.fleet.members()) < 2: await asyncio.sleep(0.01)")
    notes = tmp_path / "loading"
    loading = f"""
    import time
    for mark in "<>":
        open({str(notes)!r}, "a").write(mark)
        time.sleep(0.1)
"""
    async with start_fleet(deploy(loading + hook)):
        assert "<<" not in notes.read_text() and notes.read_text().count("<>") >= 2


@pytest.mark.long
@pytest.mark.timeout(600)
async def test_two_hundred_agents_start_and_work_with_no_false_death(start_fleet):
    async with start_fleet(probes(200)) as fleet:
        for _ in range(100):
            assert len((await fleet.gather("probe", "who")).answers) == 200
        assert [event async for event in fleet.events() if event.kind == "dead"] == []


@pytest.mark.long
async def test_an_order_for_a_role_with_no_launcher_says_so(start_fleet):
    async with start_fleet(Agent("idle"), replicas=0) as fleet:
        with pytest.raises(LaunchError, match="No launcher answers for idle"):
            await fleet.scale("idle", 1)


@given(st.lists(st.integers(0, 20), min_size=1, max_size=5), st.integers(0, 60))
def test_spreading_reaches_the_total_by_only_adding_or_only_removing(counts, total):
    shares = list(spread(dict(zip("abcde", counts, strict=False)), total).values())
    assert sum(shares) == total and min(shares) >= 0
    assert sum(abs(a - b) for a, b in zip(shares, counts, strict=True)) == abs(total - sum(counts))
    assert max(shares) - min(shares) <= max(max(counts) - min(counts), 1)


async def test_the_commands_need_only_a_url(start_fleet):
    async with start_fleet(probes(1)) as fleet:

        async def covey(*words):
            words += ("--url", fleet.url, "--fleet", fleet.name)
            return (await asyncio.to_thread(CliRunner().invoke, main, words)).output

        assert "probe-1 is ready" in await covey("scale", "probe", "2")
        assert "probe-1 has stopped" in await covey("drain", "probe-1")
        assert "probe is restarted" in await covey("restart", "probe")
        assert "Give 0 to 1000" in await covey("scale", "probe", "-1")
