"""Headless Chromium on the console, and a proxy to put between them."""

import asyncio
import contextlib
import os
import re
import shutil
from pathlib import Path
from urllib.parse import urlsplit

from axe_playwright_python.async_playwright import Axe
from playwright.async_api import async_playwright, expect

from covey.gateway import serve

expect.set_options(timeout=20_000)

WIDE, NARROW = {"width": 1280, "height": 760}, {"width": 390, "height": 800}
_CHECK = "axe.run({ resultTypes: ['violations'] }).then(({ violations }) => violations)"
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextlib.asynccontextmanager
async def browser_page():
    """A page that must log no error, reach no other host, and make no element of MARKUP."""
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "Install Chromium, or name it in CHROMIUM."
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        context, faults = await browser.new_context(viewport=WIDE), []
        context.set_default_timeout(20_000)
        context.on("weberror", lambda error: faults.append(error.error.stack))
        context.on("console", lambda m: "Content Security" in m.text and faults.append(m.text))
        context.on("request", lambda r: "//127.0.0.1:" in r.url or faults.append(r.url))
        page = await context.new_page()
        try:
            yield page
        except Exception:
            await save(page, "failure")
            raise
        finally:
            assert not faults
        assert not await page.locator("main img, main script, main a[href='/x']").count()
        await browser.close()


@contextlib.asynccontextmanager
async def console(fleet, address="", **options):
    async with serve(fleet, port=0, **options) as serving, browser_page() as page:
        page.link = serving.link
        await visit(page, serving.link, address)
        yield page


async def visit(page, link, address=""):
    await page.goto(link)
    if address:
        await page.locator("nav a").first.wait_for()
        await go(page, address)


def go(page, address):
    return page.evaluate("(address) => (location.hash = address)", f"#/{address}")


async def second_tab(page, address):
    other = await page.context.new_page()
    await visit(other, page.link, address)
    return other


async def save(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        await page.screenshot(path=Path(folder) / f"{name}.png")


def button(scope, label):
    return scope.get_by_role("button", name=label, exact=True)


def press(scope, label):
    return button(scope, label).click()


async def confirm(page, label, agree=None):
    await press(page, label)
    await press(page.get_by_role("dialog"), agree or label)


async def audit(page, name):
    """The view passes axe in both themes, one of them at 390 px, and nothing sticks out there."""
    overflowing = """() => [...document.querySelectorAll("html, main, .pane, .listing, .card")]
        .filter((box) => box.scrollWidth > box.clientWidth + 1).map((box) => box.className)"""
    if not await page.evaluate("'axe' in window"):
        await page.evaluate(Axe().axe_script)
    await page.mouse.move(0, 0)
    for theme, size in [("dark", NARROW), ("light", WIDE)]:
        await page.emulate_media(color_scheme=theme)
        await page.set_viewport_size(size)
        await expect(page.locator("[aria-disabled], [aria-busy]")).to_have_count(0)
        await page.wait_for_function(f"() => !({overflowing})().length")
        await save(page, name if size is WIDE else f"{name}-narrow")
        found = await page.evaluate(_CHECK)
        assert not found, [(fault["id"], fault["nodes"][0]["html"]) for fault in found]


class Proxy:
    """Serves a gateway under /covey/. When `frozen`, it passes nothing and closes nothing."""

    def __init__(self, url):
        self.port, self.frozen, self._tasks = urlsplit(url).port, False, set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}/covey/"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _accept(self, reader, writer):
        self._tasks.add(asyncio.create_task(self._serve(reader, writer)))

    async def _serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            head = await reader.readuntil(b"\r\n\r\n")
            head, is_ours = re.subn(rb"^(\w+) /covey/", rb"\1 /", head)
            try:
                back, onward = await asyncio.open_connection("127.0.0.1", self.port)
            except OSError:
                writer.write(b"HTTP/1.0 502 Bad Gateway\r\n\r\n<h1>Bad Gateway</h1>")
                return
            with contextlib.closing(onward):
                if not is_ours:
                    writer.write(b"HTTP/1.0 404 Not Found\r\n\r\n")
                    return
                onward.write(head.replace(b"Connection: keep-alive", b"Connection: close"))
                asking = asyncio.create_task(self._copy(reader, onward))
                self._tasks.add(asking)
                await self._copy(back, writer)

    async def _copy(self, reader, writer):
        while data := await reader.read(65536):
            if self.frozen:
                await asyncio.Event().wait()  # This connection never recovers.
            writer.write(data)
