"""Chat in the console, in headless Chromium."""

import pytest
from playwright.async_api import expect

from covey.agents import Supervisor
from covey.agents.chat import transcript
from covey.runtime import FleetConfig, ReplicaRange, RoleConfig
from tests.gateway import desk, office
from tests.gateway.browsing import audit, button, console, go, press
from tests.gateway.office import MARKUP
from tests.support import eventually

pytestmark = pytest.mark.browser

MARKDOWN = f"""

| Region | Sales |
|---|--:|
| **North** | 12 |

[docs](https://example.com/docs) [bad](javascript:alert(1)) ![far](https://example.com/a.png)
{MARKUP}

```python
print("<b>")
```"""


async def say(page, text):
    await expect(button(page, "Send")).to_be_enabled()
    await page.get_by_label("Message").fill(text)
    await page.get_by_label("Message").press("Enter")


async def test_a_reload_loses_nothing_that_was_said_or_done(fleet, signs):
    async with console(fleet, "chat/assistant") as page:
        reply, log = page.locator(".text").last, page.get_by_role("log")
        await say(page, "🙂 please wait for it")
        await expect(reply).to_have_text("Turn 1: 🙂 please wait")
        await page.reload()
        await expect(page.locator(".said")).to_have_text("🙂 please wait for it")
        await expect(reply).to_have_text("Turn 1: 🙂 please wait")
        await press(page, "Stop")
        await expect(log).to_contain_text("Stopped.")

        await say(page, "refund")
        await page.get_by_label("Note").fill("too much")
        await audit(page, "approval")
        await button(page, "Refuse").dblclick()
        await expect(reply).to_have_text("Turn 1: refund refused (too much)")

        await say(page, f"report {MARKUP}")
        await expect(reply).to_have_text(f"Turn 2: report {MARKUP}")
        await say(page, "look and crash")
        await expect(log).to_contain_text("It failed: the model is down")
        await page.reload()
        for text in [
            "Stopped.",
            "Refused: too much",
            "Let me look.",
            "assistant asks analyst",
            "analyst was not allowed to call sales",
            "analyst did not finish: its model is down",
            "It failed: the model is down",
            "120 tokens · $0.0125",
        ]:
            await expect(log).to_contain_text(text)
        await expect(page.locator("figure td").first).to_have_text(MARKUP)
        for kind, count in [("bar", 6), ("line", 3), ("pie", 3)]:
            chart = page.locator(f'[data-kind="{kind}"]')
            await expect(chart.locator(".trace :is(.point, .slice)")).to_have_count(count)
            await expect(chart.locator(".legendtext").first).to_contain_text(MARKUP[:20])
        counts = ["running 0", "waiting 0", "paused 0", "failed 1", "done 0", "cancelled 0"]
        await expect(page.locator(".chips a")).to_have_text(["all", *counts])
        await audit(page, "chat")

        signs["mended"].set()
        await press(page, "Retry")
        await expect(page.locator(".talk > .cost")).to_have_text("In all: 360 tokens · $0.0375")
        await say(page, "limited")
        await expect(log).to_contain_text("Waiting for the rate limit of slow-model, about 30 s.")
        await expect(log).to_contain_text("Nothing has come for")
        signs["go on"].set()


async def test_markdown_is_rendered_safely_and_conversations_are_listed_by_title(fleet):
    async with console(fleet, "chat/assistant") as page:
        await page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        file = {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"some notes"}
        await page.get_by_label("Attach").set_input_files(file)
        await expect(button(page, "Remove notes.txt")).to_be_visible()
        await say(page, f"Sales{MARKDOWN}")
        reply = page.locator(".text")
        await expect(reply.locator("td strong")).to_have_text("North")
        await expect(reply.locator("a")).to_have_text(["docs", "far"])
        await expect(reply).to_contain_text(MARKUP)
        await expect(reply.locator("pre")).to_have_text('print("<b>")')
        await press(page, "Copy")
        await expect(page.locator(".outcome")).to_contain_text("Copied")
        assert await page.evaluate("navigator.clipboard.readText()") == 'print("<b>")\n'
        await audit(page, "markdown")
        asked, *_ = await transcript(fleet, page.url.rpartition("/")[2])
        assert [(file.name, file.size) for file in asked.attachments] == [("notes.txt", 10)]

        await page.get_by_role("link", name="New chat").click()
        await expect(reply).to_have_count(0)
        await page.get_by_role("link", name="Sales | Region").click()
        async with page.expect_download() as download:
            await press(page, "notes.txt")
        assert (await (await download.value).path()).read_text() == "some notes"


async def test_chat_opens_on_the_supervisor_and_never_turns_to_another_role(start_fleet):
    lead = Supervisor("lead", model="test", workers=["assistant"])
    async with start_fleet(desk.desk, office.assistant(), lead) as fleet:
        async with console(fleet, "chat") as page:
            await expect(page.get_by_label("Role")).to_have_value("lead")
            await page.get_by_label("Role").select_option("desk")
            await expect(page.get_by_text("Ask desk something.")).to_be_visible()
            await say(page, "hello")
            await expect(page.locator(".text")).to_have_text("HELLO")

            await go(page, "chat/restarting")
            await expect(page.get_by_text("restarting has no replica")).to_be_visible()
            await say(page, "hello")
            await expect(button(page, "Retry")).to_be_visible()
            await expect(page.get_by_label("Role")).to_have_value("restarting")
            await expect(page.locator(".text")).to_have_count(0)


async def test_a_role_that_is_asleep_shows_no_fault_and_a_question_wakes_it(start_fleet):
    role = RoleConfig(run="tests.gateway.desk:desk", replicas=ReplicaRange(max=1, cooldown=0.2))
    async with start_fleet(FleetConfig(agents={"desk": role})) as fleet:
        await eventually(lambda: not fleet.members())
        async with console(fleet) as page:
            await expect(page.locator(".roster .badge")).to_have_text("asleep")
            assert not await page.locator('[data-tone="bad"], [data-tone="warn"]').count()
            await go(page, "chat")
            await expect(page.get_by_text("desk is asleep")).to_be_visible()
            assert not await page.locator(".problem").count()
            await say(page, "hello")
            await expect(page.locator(".text")).to_have_text("HELLO")
