"""Signing in to the console, and what it says when the gateway cannot be heard."""

import pytest
from playwright.async_api import expect

from covey.gateway import Principal, Settings, serve
from tests.gateway.browsing import Proxy, audit, browser_page, button, console, go, press
from tests.gateway.visitors import token, tokens

pytestmark = pytest.mark.browser


async def sign_in(page, text):
    await page.get_by_label("Token").fill(text)
    await press(page, "Sign in")


async def test_wrong_tokens_return_to_the_form_and_principals_land_on_what_they_may_use(fleet):
    async with console(fleet, authenticate=tokens) as page:
        await expect(page.locator("h2")).to_have_text("This fleet needs a token")
        await audit(page, "sign-in")
        for wrong in ("пароль 🙂", "wrong-0123456789abcdef"):
            await sign_in(page, wrong)
            await expect(page.get_by_label("Token")).to_have_value("")
            await expect(page.locator("h2")).to_have_text("That token is not accepted")
        await sign_in(page, f" {page.link}#token={token('ada')} ")
        await expect(page.locator("nav a")).to_have_text(["chat", "runs"])
        await expect(page.locator(".account")).to_contain_text("ada")
        await page.get_by_label("Message").fill("a secret")
        await press(page, "Sign out")
        await page.reload()
        await sign_in(page, token("guest"))
        await expect(page.locator("main")).to_contain_text("you may call desk.add")
        await expect(page.locator("nav a")).to_have_count(0)


async def test_the_page_recovers_and_keeps_its_place_when_a_gateway_restarts(fleet):
    await fleet.submit("desk", "echo", id="later", delay=600)
    async with browser_page() as page:
        async with serve(fleet, port=0) as first:
            await page.goto(first.link)
            await page.get_by_role("link", name="tasks").click()
            await page.get_by_role("link", name="later").click()
        await expect(page.locator("#trouble")).not_to_be_empty()
        async with serve(fleet, port=int(first.url.rpartition(":")[2])) as second:
            await expect(page.get_by_text("That token is not accepted")).to_be_visible()
            await page.goto(second.link)
            await expect(button(page, "Cancel task")).to_be_visible()
            await expect(page.locator("#trouble")).to_be_empty()


async def test_behind_a_proxy_with_cookies_a_silent_drop_is_shown_and_outlasted(fleet, signs):
    def by_cookie(request):
        assert "authorization" not in request.headers
        if request.cookies.get("session") == "open":
            return Principal("olive", scopes=["operate"])
        return None

    settings = Settings(keep_alive=0.2, sign_out_url="healthz")
    async with (
        serve(fleet, port=0, authenticate=by_cookie, settings=settings) as serving,
        Proxy(serving.url) as proxy,
        browser_page() as page,
    ):
        await page.context.add_cookies([{"name": "session", "value": "open", "url": proxy.url}])
        await page.goto(proxy.url)
        ready = page.locator('.topology [data-state="ready"]')
        await expect(ready).to_have_count(3)
        proxy.frozen = True
        await expect(page.locator("#trouble")).to_contain_text("did not answer")
        await expect(ready).to_have_count(0)
        await expect(page.locator(".totals")).not_to_contain_text("a second")
        proxy.frozen = False
        await expect(ready).to_have_count(3)

        await go(page, "chat/assistant")
        await page.get_by_label("Message").fill("please wait for it")
        await press(page, "Send")
        await expect(page.locator(".text")).to_have_text("Turn 1: please wait")
        proxy.frozen = True
        await expect(page.locator("#trouble")).not_to_be_empty()
        signs["go on"].set()
        proxy.frozen = False
        await expect(page.locator(".text")).to_have_text("Turn 1: please wait for it")
        await press(page, "Sign out")
        await expect(page).to_have_url(f"{proxy.url}healthz")
