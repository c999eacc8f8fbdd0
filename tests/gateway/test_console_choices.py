"""The console does nothing that its user did not choose, whatever changes under their hands."""

import pytest
from playwright.async_api import expect

from covey.workflows import Runs
from tests.gateway import desk, office
from tests.gateway.browsing import audit, button, console, go, press, second_tab
from tests.support import eventually

pytestmark = pytest.mark.browser

LARGE = 2**53 + 1
# A test could not be sure to click within the moment for which a new button is not armed.
CLICK_ON_ARRIVAL = """() => new MutationObserver(([{ target }]) => {
    if (!target.ariaDisabled) return;
    target.dataset.tried = "";
    target.dispatchEvent(new MouseEvent("click", { bubbles: true, cancelable: true, detail: 1 }));
}).observe(document.body, { subtree: true, attributeFilter: ["aria-disabled"] })"""


@pytest.fixture
async def fleet(start_fleet):
    async with start_fleet(desk.desk, office.forms(), office.signing(), office.orders()) as fleet:
        yield fleet


async def slow_double_click(page, target, until):
    """The second click comes where the first did, once the page has changed."""
    await target.click()
    await expect(until).to_be_visible()
    await page.mouse.down(click_count=2)
    await page.mouse.up(click_count=2)


async def test_a_double_click_or_a_moving_row_cancels_nothing_else(fleet):
    tasks = [await fleet.submit("desk", "echo", id=id, delay=600) for id in ("one", "two", "six")]
    runs = Runs(fleet)
    await runs.wait(await runs.start("orders", {"item": "lamp"}, thread_id="t"))
    async with console(fleet, "tasks") as page:
        await expect(page.locator(".item")).to_have_count(3)
        await page.locator(".item", has_text="two").hover()
        await page.mouse.down()
        await fleet.submit("desk", "echo", id="late", delay=600)
        await expect(page.locator(".held")).to_contain_text("Newer rows wait")
        await page.mouse.up()
        await expect(page.locator(".pane h2 span").first).to_have_text("two")

        dialog = page.get_by_role("dialog")
        await button(page, "Cancel task").dblclick()
        await expect(dialog).to_contain_text("Cancel the task two?")
        await audit(page, "confirmation")
        await slow_double_click(page, button(dialog, "Cancel task"), page.locator(".outcome"))
        await expect(page.locator(".item")).to_have_count(4)
        states = [(await task.status()).state for task in tasks]
        assert states == ["delayed", "cancelled", "delayed"]

        await go(page, "runs/t")
        await press(page, "Cancel run")
        await slow_double_click(page, button(dialog, "Cancel run"), button(page, "Resume"))
        # A button that an update puts under the pointer takes no click at first, even a single one.
        await button(page, "Delete").hover()
        await page.evaluate(CLICK_ON_ARRIVAL)
        await runs.wait(await runs.resume("t"))
        await expect(page.locator("[data-tried]")).to_have_text("Cancel run")
        assert not await dialog.count()
        started = [event async for event in runs.events("t", kinds=["queued"])]
        assert len(started) == 2


async def test_each_question_is_answered_once_and_a_form_outlasts_updates(fleet):
    runs = Runs(fleet)
    await runs.start("forms", {}, thread_id="t")
    async with console(fleet, "runs/t") as page:
        asking = page.locator(".pause:not(.settled)")
        await expect(asking.locator("dt")).to_have_text(["type", "about"])  # It is no tool call.
        await slow_double_click(page, button(page, "Yes"), page.get_by_text("Second?"))
        await button(page, "No").focus()
        await page.keyboard.down("Enter")
        await expect(page.get_by_label("account")).to_be_visible()
        await page.keyboard.down("Enter")  # The key repeats.
        await page.keyboard.up("Enter")
        await expect(page.locator(".answer")).to_have_text(["Answered: Yes", "Answered: No"])

        await press(page, "Add to labels")
        await page.get_by_label("labels 1").fill("fragile")
        await page.get_by_label("speed").select_option("courier")
        await audit(page, "form")
        await page.get_by_label("account").fill(str(LARGE)[:-4] + "xxxx")
        await page.get_by_label("account").evaluate("(input) => input.setSelectionRange(12, 16)")
        await page.set_viewport_size({"width": 1280, "height": 420})
        top = await page.locator(".pane").evaluate("(pane) => (pane.scrollTop = 150)")
        await runs.signal("t", "unrelated")
        await expect(page.get_by_text("Unused signals")).to_be_attached()
        assert await page.locator(".pane").evaluate("(pane) => pane.scrollTop") >= top
        await page.keyboard.type(str(LARGE)[-4:])
        await page.keyboard.press("Enter")

        await expect(asking).to_contain_text("ask waits for the signal paid")
        for text, is_json in [("[1]", True), ("007", False), ("3 days", False), (LARGE, True)]:
            await page.get_by_label("Value").fill(str(text))
            await expect(page.get_by_label("as JSON")).to_be_checked(checked=is_json)
        await press(page, "Send signal")
        delivery = office.Delivery(LARGE, "courier", ["fragile"])
        await expect(page.locator(".state li")).to_have_text(repr((True, False, delivery, LARGE)))


async def test_a_second_tab_whose_answer_loses_is_refused_and_shown_the_winner(fleet):
    runs = Runs(fleet)
    await runs.wait(await runs.start("signing", {}, thread_id="t"))
    async with console(fleet, "runs/t") as page:
        other = await second_tab(page, "runs/t")
        winner, loser = (tab.locator(".pause", has_text="legal") for tab in (page, other))
        await expect(button(loser, "No")).to_be_visible()
        await other.route("**/v1/threads/t", lambda route: route.abort())  # It hears no news.
        await press(winner, "Yes")
        await expect(winner).to_contain_text("Answered: Yes")
        await press(loser, "No")
        await expect(loser).to_contain_text("Your answer was refused")
        await other.unroute("**/v1/threads/t")
        await press(page.locator(".pause", has_text="finance"), "No")

        async def is_done():
            return (await runs.summary("t")).status == "done"

        await eventually(is_done)
        await expect(other.locator(".state li")).to_have_text(["finance: False", "legal: True"])
        await expect(loser).to_contain_text("Answered: YesYour answer was refused")
