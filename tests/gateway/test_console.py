"""Each view of the console, in headless Chromium. With SCREENSHOTS=FOLDER, they are saved there."""

import asyncio
import contextlib
import os
import re
import signal
from dataclasses import dataclass
from datetime import date

import pytest
from playwright.async_api import expect

from covey.agents import memory
from covey.agents.memory.service import Options
from covey.consensus import Review, decide, get_decision, voter
from covey.runtime import Agent, Context, FleetConfig, RoleConfig
from covey.workflows import Runs
from tests.consensus.voters import (
    DAYS,
    FORGERY,
    PROOF,
    QUESTION,
    follow_script,
    revise_or_die,
    script,
)
from tests.gateway import desk, office
from tests.gateway.browsing import audit, confirm, console, go, press, save
from tests.gateway.office import MARKUP
from tests.support import member

pytestmark = pytest.mark.browser

DESK = "tests.gateway.desk:desk"
# A death is drawn for seconds only, so a test that looked now and then could miss it.
RECORD_STATES = """() => new MutationObserver((changes) => changes.forEach(({ target }) =>
    (window.seen ??= []).push(`${target.dataset.member} ${target.dataset.state}`)
)).observe(document.body, { subtree: true, attributeFilter: ["data-state"] })"""


async def was_drawn(page, state):
    await page.wait_for_function("(state) => window.seen?.includes(state)", arg=state)
    return await page.evaluate("window.seen")


@contextlib.asynccontextmanager
async def traffic(fleet, *roles, callers=3):
    async def call(role):
        while True:
            await fleet.call(role, "nap", 0.4)

    calling = [asyncio.create_task(call(role)) for role in roles * callers]
    try:
        yield
    finally:
        for task in calling:
            task.cancel()


async def test_agents_turn_suspect_and_dead_and_work_moves_while_the_page_is_open(start_fleet):
    sizes = {"planner": 2, "reader": 7, "writer": 4}
    agents = {
        role: RoleConfig(run=DESK, replicas=replicas, concurrency=8)
        for role, replicas in sizes.items()
    }
    async with (
        start_fleet(FleetConfig(agents=agents), topology="hierarchical", name="docs") as fleet,
        traffic(fleet, "planner", *["reader"] * 5, "writer", "writer", callers=4),
        console(fleet) as page,
    ):

        def drawn(id, state):
            return page.locator(f'.topology [data-member="{id}"][data-state="{state}"]')

        await expect(page.locator('.topology [data-state="ready"]')).to_have_count(13)
        await expect(page.locator(".roster tbody td:last-child").last).not_to_have_text("0")
        frames = [await page.evaluate("document.querySelector('.traffic').toDataURL()")]
        await page.evaluate("new Promise((done) => setTimeout(done, 200))")
        assert await page.evaluate("document.querySelector('.traffic').toDataURL()") not in frames

        await page.evaluate(RECORD_STATES)
        os.kill(member(fleet, "writer-2").pid, signal.SIGKILL)
        await was_drawn(page, "writer-2 dead")
        await expect(page.locator('.news [data-state="reassigned"]').first).to_be_visible()
        await save(page, "fleet")
        await expect(drawn("writer-2", "ready")).to_be_visible()

        os.kill(member(fleet, "writer-3").pid, signal.SIGSTOP)
        seen = await was_drawn(page, "writer-3 dead")
        assert seen.index("writer-3 suspect") < seen.index("writer-3 dead")


async def test_a_late_suspicion_does_not_hide_a_death(start_fleet):
    async with start_fleet(desk.desk) as fleet, console(fleet) as page:
        await expect(page.locator('.topology [data-state="ready"]')).to_have_count(1)
        await page.evaluate(RECORD_STATES)
        fleet.emit("dead", member="desk-0", cause="it was killed")
        fleet.emit("suspect", member="desk-0")
        await was_drawn(page, "desk-0 dead")
        await expect(page.locator('.topology [data-state="ready"]')).to_have_count(1)
        assert "desk-0 suspect" not in await page.evaluate("window.seen")


@pytest.mark.long
@pytest.mark.timeout(600)
async def test_a_hundred_agents_are_drawn(start_fleet):
    """It prints how evenly frames came, for the docs."""
    timing = """async () => {
        const times = [];
        while (times.length < 300) times.push(await new Promise(requestAnimationFrame));
        const gaps = times.slice(1).map((time, at) => time - times[at]).sort((a, b) => a - b);
        return { perSecond: 299_000 / (times.at(-1) - times[0]), p99: gaps.at(-3) };
    }"""
    async with (
        start_fleet(FleetConfig(agents={"desk": RoleConfig(run=DESK, replicas=100)})) as fleet,
        traffic(fleet, "desk", callers=100),
        console(fleet) as page,
    ):
        await expect(page.locator('.topology [data-state="ready"]')).to_have_count(100)
        await expect(page.locator(".roster tbody td:last-child").last).not_to_have_text("0")
        for _ in range(3):
            print("frames:", await page.evaluate(timing))
        await save(page, "hundred")


async def test_deaths_are_dated_and_outlast_dead_letters_and_labels_keep_their_numbers(start_fleet):
    async with start_fleet(Agent("a-role-whose-name-is-very-long"), replicas=2) as fleet:
        for _ in range(2):
            fleet.emit("dead", member="reader-7", cause="it was killed")
        for number in range(120):
            fleet.emit("dead_letter", task=f"t-{number}", error=MARKUP)
        async with console(fleet) as page:
            await expect(page.locator(".news li")).to_contain_text(["it was killed (2 times)"])
            await expect(page.locator(".news time")).to_contain_text(str(date.today().year))
            await expect(page.locator(".label").last).to_have_text("a-role-whose-…long-1")
            await audit(page, "members")
            await page.get_by_role("link", name="All events").click()
            await page.get_by_role("link", name="dead_letter 120").click()
            await page.get_by_role("searchbox").fill("t-3 ")
            await expect(page.locator(".item")).to_have_count(1)
            await page.locator(".item").click()
            await expect(page.locator(".pane")).to_contain_text(MARKUP)
            await audit(page, "events")


async def test_a_task_is_found_understood_and_retried_by_keyboard(fleet, signs):
    task = await fleet.submit("desk", "fail", MARKUP, id=MARKUP, retries=0)
    batch = await fleet.submit_many("desk", "echo", range(2**53, 2**53 + 60), prefix="page")
    assert len([result async for result in batch.results()]) == 60
    async with console(fleet, "tasks?state=done") as page:
        seen = set()
        for count in (25, 25, 10):
            await expect(page.locator(".item")).to_have_count(count)
            seen |= set(titles := await page.locator(".item b").all_text_contents())
            if count == 25:
                await page.get_by_role("link", name="Next").click()
                await expect(page.locator(".item b").first).not_to_have_text(titles[0])
        assert len(seen) == 60
        await expect(page.get_by_role("link", name="done 60")).to_be_visible()
        await audit(page, "queues")
        await page.get_by_role("searchbox").fill("page-59")
        await expect(page.locator(".item")).to_have_count(1)
        await page.locator(".item").click()
        await page.reload()
        await expect(page.locator(".pane .value")).to_have_text(str(2**53 + 59))

        await go(page, "tasks")
        await page.get_by_role("link", name="failed 1").press("Enter")
        await expect(page.locator(".item b")).to_have_text([MARKUP])
        await page.keyboard.press("Tab")  # past the count of those cancelled
        await page.keyboard.press("Tab")
        await page.keyboard.press("Enter")
        await expect(page.locator(".pane pre")).to_contain_text("in fail")
        await expect(page.locator(".pane .value")).to_have_text(MARKUP)
        await audit(page, "task")
        signs["mended"].set()
        for key in ("Tab", "Tab", "Enter"):
            await page.keyboard.press(key)
        await expect(page.locator(".outcome")).to_contain_text("is queued again")
        assert await task.result() == "mended"


async def test_a_failed_run_marks_where_it_failed_and_is_resumed_in_bulk(start_fleet, signs):
    async with start_fleet(office.scanning().as_agent("scanning")) as fleet:
        runs = Runs(fleet)
        for thread in ("scan-1", "scan-2"):
            await runs.start("scanning", {"pages": [1, 2, 3]}, thread_id=thread)
        async with console(fleet, "runs/scan-1?status=failed") as page:
            places = ["read, Send 2, step 1", "read › recognise, step 2"]  # noqa: RUF001
            await expect(page.locator(".failure h3")).to_have_text(places)
            await expect(page.locator(".failure pre").last).to_be_visible()
            await expect(page.locator('.node[data-state="failed"] text')).to_have_text("read")
            await expect(page.get_by_text("read, Send 3, step 1")).to_be_visible()
            await expect(page.locator(".rows .item")).to_have_count(2)
            await audit(page, "failed-run")
            signs["mended"].set()
            await confirm(page, "Resume all")
            await expect(page.locator(".outcome")).to_contain_text("Resumed 2 threads.")
            await expect(page.locator(".state li")).to_have_count(6)
            await page.get_by_role("link", name="step 0").click()
            await expect(page.locator(".state")).not_to_contain_text("read 2")


async def test_a_decision_is_shown_round_by_round_and_takes_the_truth(start_fleet):
    judge = Agent("judge")

    async def revise(review: Review, ctx: Context):
        if ctx.member.id == "judge-0":
            raise RuntimeError("it has gone home")
        return await revise_or_die(review, ctx)

    voter(judge, revise=revise)(follow_script)
    sure = PROOF | {"confidence": 0.85}
    lines = script(sure, PROOF, FORGERY, {"choice": "Friday", "reason": MARKUP}, "raise")
    async with start_fleet(judge, replicas=5) as fleet:
        decision = await decide(fleet, "judge", QUESTION, DAYS, context=lines, topic="ferries")
        async with console(fleet, f"decisions?q={decision.id[:8]}") as page:
            await page.locator(".item", has_text="ferries").click()
            first, second = (page.locator(".card", has_text=f"Round {n}") for n in (1, 2))
            for text in (MARKUP, "the model is down", "85%"):
                await expect(first).to_contain_text(text)
            await expect(page.locator(".totals")).to_contain_text("85%its voters' mean confidence")
            await expect(second).to_contain_text("was Friday")
            await expect(second.locator("tr", has_text="it has gone home")).to_have_count(1)
            await expect(second.get_by_role("cell", name="judge-0", exact=True)).to_have_count(1)
            await audit(page, "decisions")
            await confirm(page, "Tuesday", "Confirm")
            await expect(page.locator(".card", has_text="Credibility")).to_contain_text("judge-1")
            await expect(page.get_by_text("confirmed as true")).to_be_visible()
            assert (await get_decision(fleet, decision.id)).truth == "Tuesday"


@dataclass
class Tally:
    count: int = 0


async def test_actors_and_schedules_are_found_and_operated(start_fleet):
    counter = Agent("counter", actor=Tally)

    @counter.handler
    async def bump(ctx: Context[Tally]) -> None:
        ctx.actor.count += 41
        ctx.set_timer("bump", after=3600)

    async with start_fleet(counter, desk.desk) as fleet:
        for key in ("a/1", "b/2"):
            await fleet.call("counter", "bump", key=key)
        await fleet.schedules.set("daily", "desk.echo", "hi", cron="@daily")
        async with console(fleet, "actors") as page:
            await expect(page.get_by_text("2 actors")).to_be_visible()
            await page.get_by_role("searchbox").fill("b/")
            await expect(page.locator(".item")).to_have_count(1)
            await page.locator(".item").click()
            await expect(page.locator(".pane")).to_contain_text("Timer bump")
            await expect(page.locator(".pane .value dd")).to_have_text("41")
            await audit(page, "actors")
            await confirm(page, "Delete")
            await expect(page.locator(".outcome")).to_contain_text("b/2 is deleted")
            assert [actor.key async for actor in fleet.actors.list("counter")] == ["a/1"]

            await go(page, "schedules/daily")
            await expect(page.locator(".pane dl")).to_contain_text(re.compile("UTC|GMT|[A-Z]T"))
            await press(page, "Pause")
            await expect(page.get_by_role("link", name="paused 1")).to_be_visible()
            await audit(page, "schedules")
            await confirm(page, "Run now")
            await expect(page.locator(".outcome")).to_contain_text("Submitted the task")


async def test_memory_shows_its_reading_and_paths_and_suggests_names(start_fleet):
    facts = [
        memory.Fact("Ada", "adviser", "Babbage", passage="Babbage advised Ada."),
        memory.Fact("Babbage", "colleague", "Herschel"),
        memory.Fact("Somerville", "colleague", "Babbage"),
        memory.Fact("Herschel", "wrote", MARKUP, passage=MARKUP),
        memory.Fact("Somerville", "wrote", "Mechanism of the Heavens"),
    ]
    async with start_fleet(memory.role(Options())) as fleet:
        await fleet.call("memory", "write", memory.Change(facts))
        async with console(fleet, "memory") as page:
            search = page.get_by_label("Search", exact=True)
            await search.fill("What did the colleagues of Ada's adviser write?")
            await page.keyboard.press("Enter")
            await expect(page.locator("td b", has_text=MARKUP).first).to_be_visible()
            await expect(page.locator(".reading")).to_contain_text("colleague")
            await audit(page, "memory")
            await page.locator(".node", has_text="Herschel").press("Enter")
            await expect(page.get_by_role("heading", name="From Herschel")).to_be_visible()
            await search.fill("Somervile")
            await search.press("Enter")
            await page.get_by_role("link", name="Somerville").click()
            await expect(page.get_by_role("heading", name="From Somerville")).to_be_visible()
