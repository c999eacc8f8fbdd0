"""Gateways on a free port, and the clients that visit them."""

import contextlib

import httpx
from httpx_sse import aconnect_sse

from covey.gateway import OPERATE, TENANTS, Principal, Settings, Tokens, serve

PRINCIPALS = [
    Principal("operator", scopes=[OPERATE]),
    Principal("ada", allow=["*"], scopes=[TENANTS]),
    Principal("bob", allow=["*"]),
    Principal("guest", allow=["desk.add"]),
]


def token(name):
    return f"{name}-0123456789abcdef"


def bearer(name):
    return {"authorization": f"Bearer {token(name)}"}


tokens = Tokens({token(principal.name): principal for principal in PRINCIPALS})


@contextlib.asynccontextmanager
async def visiting(fleet, authenticate=tokens, **settings):
    """A client that is ada, unless a request says otherwise."""
    async with (
        serve(fleet, port=0, authenticate=authenticate, settings=Settings(**settings)) as serving,
        client(serving.url) as http,
    ):
        yield http


def client(url, name="ada"):
    # Loading certificates would take most of a test's time.
    return httpx.AsyncClient(
        base_url=url, headers=bearer(name), timeout=30, verify=False, trust_env=False
    )


@contextlib.asynccontextmanager
async def listening(http, method, url, **options):
    async with aconnect_sse(http, method, url, **options) as source:
        async with contextlib.aclosing(source.aiter_sse()) as events:
            yield events


async def heard(http, method, url, **options):
    async with listening(http, method, url, **options) as events:
        return [event async for event in events]


def refusal(response):
    error = response.json()["error"]
    assert error["status"] == response.status_code and "Traceback" not in response.text
    return response.status_code, error["type"]
