"""Every route, given requests that are nearly right, answers properly and never with a 500."""

import asyncio
import json
from urllib.parse import quote

import httpx
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from covey.consensus import decide
from covey.workflows import Runs
from tests.consensus.voters import DAYS, PROOF, QUESTION, make_judge, script
from tests.gateway import desk, office
from tests.gateway.visitors import bearer, visiting

TEXT = st.text(max_size=8) | st.sampled_from(
    ["*", ">", "a.b", "a b", "\r\n", "\0", "\ud800", "%", "-1", "nan", "9" * 30, "é" * 3000]
)
NUMBERS = st.sampled_from([0, -1, 0.5, 2**63, 10**30, 1e308, -1e-300, float("inf")])
KEYS = TEXT | st.sampled_from(["__covey__", "item", "configurable", "recursion_limit"])
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)
# What each parameter or field may rightly be.
RIGHT = {
    "target": ["desk"],
    "role": ["desk", "orders", "assistant"],
    "method": ["echo", "add", "fail"],
    "id": ["~ada~task", "decision"],
    "thread": ["order"],
    "thread_id": ["order", ""],
    "run": ["first"],
    "input": [{"item": "tea"}, {"item": "oak"}],
    "text": ["hello", "refund"],
    "voters": ["judge", ["judge-0"]],
    "question": [QUESTION],
    "options": [DAYS],
    "context": [script(PROOF)],
    "truth": ["Tuesday"],
    "timeout": [5],
    "limit": [1, 1000],
    "state": ["failed"],
}
SELDOM = st.sampled_from([False] * 6 + [True])
WAITS = ("/result", "/events", "/{run}")


@st.composite
def requests(draw, document):
    def value(name, odd):
        is_right = name in RIGHT and draw(st.sampled_from([True] * 7 + [False]))
        return draw(st.sampled_from(RIGHT[name]) if is_right else odd)

    def escaped(text):
        return quote(str(text), safe="", errors="surrogatepass").replace(".", "%2E")

    routes = [(path, method) for path, methods in document["paths"].items() for method in methods]
    routes += [route for route in routes if route[1] == "post"] * 2
    path, method = draw(st.sampled_from([r for r in routes if "/desk/" not in r[0]]))
    operation, url, query, body = document["paths"][path][method], path, [], b""
    for parameter in operation["parameters"]:
        name = parameter["name"]
        if parameter["in"] == "path":
            url = url.replace(f"{{{name}}}", escaped(value(name, TEXT)))
        elif draw(SELDOM):
            query.append(f"{name}={escaped(value(name, TEXT | NUMBERS))}")
    if content := operation.get("requestBody"):
        kind = content["content"]["application/json"]["schema"].get("$ref", "").rpartition("/")[2]
        schema = document["components"]["schemas"].get(kind, {})
        fields = {
            name: value(name, TEXT | NUMBERS | VALUES)
            for name in schema.get("properties", ())
            if name in schema["required"] or draw(SELDOM)
        }
        body = json.dumps(fields if schema else draw(VALUES)).encode()
        if draw(SELDOM):
            at = draw(st.integers(0, len(body)))
            body = body[:at] + draw(st.binary(max_size=2)) + body[at + 1 :]
    headers = bearer(draw(st.sampled_from(["operator", "ada"])))
    if name := draw(st.sampled_from(["", "", "idempotency-key", "last-event-id"])):
        headers[name] = draw(st.sampled_from([b"1", b"", b"\xff *", b"9" * 18, b"k" * 3000]))
    return path, method, f"{url}?{'&'.join(query)}", headers, body


def check(http, path, method, url, headers, body):
    waits, text = path.endswith(WAITS), ""
    try:
        with http.stream(
            method, url, headers=headers, content=body, timeout=0.3 if waits else 60
        ) as response:
            if response.is_success and path in ("/v1/pictures", "/v1/events"):
                return  # they have no end
            text = response.read().decode()
    except httpx.ReadTimeout:
        assert waits
        return
    assert "InternalError" not in text and "Traceback" not in text
    if "event-stream" in response.headers.get("content-type", ""):
        last = text.removesuffix("\n\n").rpartition("\n\n")[2]
        assert "event: end\n" in last or "event: error\n" in last
    elif response.is_error:
        assert response.json()["error"]["status"] == response.status_code
    elif response.status_code != 204:
        response.json()


@pytest.mark.parametrize(
    "examples", [200, pytest.param(10_000, marks=[pytest.mark.long, pytest.mark.timeout(900)])]
)
async def test_no_request_breaks_the_gateway(start_fleet, examples):
    agents = desk.desk, office.orders(), office.assistant(), make_judge()
    async with start_fleet(*agents) as fleet, visiting(fleet) as visitor:
        document = (await visitor.get("/openapi.json")).json()
        await fleet.submit("desk", "echo", id="~ada~task")
        order = {"thread_id": "order", "run_id": "first", "owner": "ada"}
        await Runs(fleet).start("orders", {"item": "oak"}, **order)
        RIGHT["id"][1] = (await decide(fleet, "judge", QUESTION, DAYS, context=script(PROOF))).id

        @settings(
            max_examples=examples,
            derandomize=True,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(request=requests(document))
        def fuzz(request):
            check(http, *request)

        with httpx.Client(base_url=visitor.base_url, verify=False, trust_env=False) as http:
            await asyncio.to_thread(fuzz)
        assert {member.state for member in fleet.members()} == {"ready"}
