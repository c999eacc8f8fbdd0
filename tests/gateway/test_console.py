"""The console in headless Chromium. With SCREENSHOTS=FOLDER, each view is saved there."""

import asyncio
import contextlib
import os
import shutil
import signal
from pathlib import Path

import pytest
from playwright.async_api import async_playwright, expect

from covey.agents import memory
from covey.agents.memory.service import Options
from covey.consensus import decide
from covey.gateway import Settings, serve
from covey.runtime import FleetConfig, RoleConfig
from covey.workflows import Runs
from tests.consensus.voters import DAYS, FORGERY, PROOF, QUESTION, make_judge, script
from tests.gateway.office import MARKUP
from tests.gateway.visitors import token, tokens
from tests.support import member

pytestmark = pytest.mark.browser
expect.set_options(timeout=30_000)

DESK = "tests.gateway.desk:desk"
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextlib.asynccontextmanager
async def console(fleet, view, **options):
    """A page that must log no error, reach no other site, and make no element of MARKUP."""
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "Install Chromium, or name it in CHROMIUM."
    async with serve(fleet, port=0, **options) as serving, async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page, faults = await browser.new_page(viewport={"width": 1280, "height": 760}), []
        page.on("pageerror", faults.append)
        page.on("console", lambda m: "Content Security" in m.text and faults.append(m.text))
        page.on("request", lambda r: r.url.startswith(serving.url) or faults.append(r.url))
        await page.goto(serving.link)
        if view:
            await page.get_by_role("link", name=view).click()
        yield page
        assert not faults
        assert not await page.locator("main img, main svg a, main a[href='/x']").count()
        await browser.close()


async def save(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        await page.screenshot(path=Path(folder) / f"{name}.png")


def press(page, label):
    return page.get_by_role("button", name=label, exact=True).click()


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
        console(fleet, "fleet") as page,
    ):

        def drawn(id, state):
            return page.locator(f'.topology [data-member="{id}"][data-state="{state}"]')

        await expect(page.locator('.topology [data-state="ready"]')).to_have_count(13)
        await expect(page.locator(".roster tbody td:last-child").last).not_to_have_text("0")
        frames = [await page.evaluate("document.querySelector('.traffic').toDataURL()")]
        await page.evaluate("new Promise((done) => setTimeout(done, 200))")
        assert await page.evaluate("document.querySelector('.traffic').toDataURL()") not in frames

        os.kill(member(fleet, "writer-2").pid, signal.SIGKILL)
        await expect(drawn("writer-2", "dead")).to_be_visible()
        await expect(page.locator('.news [data-state="reassigned"]').first).to_be_visible()
        await page.evaluate("new Promise((done) => setTimeout(done, 1500))")  # nodes glide
        await save(page, "fleet")
        await expect(drawn("writer-2", "ready")).to_be_visible()

        watch = """() => new MutationObserver((changes) => changes.forEach(({ target }) =>
            (window.seen ??= []).push(`${target.dataset.member} ${target.dataset.state}`)
        )).observe(document.body, { subtree: true, attributeFilter: ["data-state"] })"""
        await page.evaluate(watch)
        os.kill(member(fleet, "writer-3").pid, signal.SIGSTOP)
        await expect(drawn("writer-3", "dead")).to_be_visible()
        seen = await page.evaluate("window.seen")
        assert seen.index("writer-3 suspect") < seen.index("writer-3 dead")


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
        console(fleet, "fleet") as page,
    ):
        await expect(page.locator('.topology [data-state="ready"]')).to_have_count(100)
        await expect(page.locator(".roster tbody td:last-child").last).not_to_have_text("0")
        for _ in range(3):
            print("frames:", await page.evaluate(timing))
        await save(page, "hundred")


async def test_a_dead_letter_is_shown_and_retried(fleet, signs):
    await fleet.submit_many("desk", "echo", range(4), prefix="page")
    await fleet.submit("desk", "echo", id="reminder", delay=600)
    task = await fleet.submit("desk", "fail", MARKUP, id=MARKUP, retries=0)
    async with console(fleet, "tasks") as page:
        await expect(page.locator("#dead-letters")).to_contain_text(f"ValueError: {MARKUP}")
        await save(page, "tasks")
        signs["mended"].set()
        await press(page, "Retry")
        await expect(page.locator("#dead-letters")).to_have_text("There are none.")
        assert await task.result() == "mended"


async def test_a_run_shows_its_graph_and_steps_and_its_pause_is_answered(fleet):
    runs = Runs(fleet)
    await runs.wait(await runs.start("orders", {"item": "tea"}, thread_id="order-1"))
    await runs.start("orders", {"item": MARKUP}, thread_id=MARKUP, owner="ada")
    async with console(fleet, "runs") as page:
        await expect(page.locator(".pause p")).to_have_text(f"Ship {MARKUP}?")
        await expect(page.locator('.node[data-state="next"] text')).to_have_text("review")
        await save(page, "runs")
        await page.get_by_label("Status").select_option("done")
        await expect(page.locator("a.item b")).to_have_text(["order-1"])
        await page.get_by_label("Answer", exact=True).fill("false")
        await expect(page.get_by_label("as JSON")).to_be_checked()
        await page.get_by_label("Answer", exact=True).fill("by sea")
        await press(page, "Answer")
        await expect(page.locator(".state")).to_contain_text('"shipped"')
        await page.get_by_role("button", name="review step").click()
        await expect(page.locator(".state")).to_contain_text("reviewed: by sea")
        await expect(page.locator(".state")).not_to_contain_text("shipped")


async def test_a_decision_is_shown_round_by_round(start_fleet):
    lines = script(PROOF, PROOF, FORGERY, {"choice": "Friday", "reason": MARKUP}, "raise")
    async with start_fleet(make_judge(), replicas=5) as fleet:
        await decide(fleet, "judge", QUESTION, DAYS, context=lines)
        async with console(fleet, "decisions") as page:
            first, second = (page.locator(".card", has_text=f"Round {n}") for n in (1, 2))
            await expect(first).to_contain_text(MARKUP)
            await expect(first).to_contain_text("the model is down")
            await expect(second).to_contain_text("was Friday")
            await save(page, "decisions")


async def test_chat_streams_draws_blocks_asks_for_approval_and_survives_a_reload(fleet, signs):
    async def say(text):
        await expect(page.get_by_role("button", name="Send")).to_be_enabled()
        await page.get_by_label("Message").fill(text)
        await page.keyboard.press("Enter")

    async with console(fleet, "", authenticate=tokens, settings=Settings(keep_alive=0.1)) as page:
        await page.get_by_label("Token").fill(token("ada"))
        await press(page, "Sign in")
        await expect(page.locator("nav a")).to_have_text(["chat", "runs"])
        await page.get_by_label("Role").select_option("assistant")
        reply = page.locator(".text").last

        await say("🙂 please wait for it")
        await expect(reply).to_have_text("Turn 1: 🙂 please wait")
        await page.reload()
        await expect(reply).to_have_text("Turn 1: 🙂 please wait")
        signs["go on"].set()
        await expect(reply).to_have_text("Turn 1: 🙂 please wait for it")

        await say("refund")
        await page.get_by_label("Note").fill("too much")
        await save(page, "approval")
        await press(page, "Refuse")
        await expect(reply).to_have_text("Turn 2: refund refused (too much)")

        await say(f"report {MARKUP}")
        await expect(reply).to_have_text(f"Turn 3: report {MARKUP}")
        await expect(page.locator(".trace .nested").first).to_contain_text("analyst calls sales")
        await expect(page.locator("figure td").first).to_have_text(MARKUP)
        for kind, mark, count in [
            ("bar", ".point", 6),
            ("line", ".point", 3),
            ("pie", ".slice", 3),
        ]:
            chart = page.locator(f'[data-kind="{kind}"]')
            await expect(chart.locator(f".trace {mark}")).to_have_count(count)
            await expect(chart.locator(".legendtext").first).to_contain_text(MARKUP[:20])
        await page.set_viewport_size({"width": 1280, "height": 1500})
        await save(page, "chat")

        await say("crash")
        await expect(page.locator(".log .problem")).to_have_text("RuntimeError: the model is down")


async def test_memory_is_searched_and_its_paths_are_drawn(start_fleet):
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
            question = "What did the colleagues of Ada's adviser write?"
            await page.get_by_label("Search", exact=True).fill(question)
            await page.keyboard.press("Enter")
            await expect(page.locator("td b", has_text=MARKUP)).to_be_visible()
            await save(page, "memory")
            await page.locator(".node", has_text="Herschel").click()
            await expect(page.get_by_role("heading", name="From Herschel")).to_be_visible()
