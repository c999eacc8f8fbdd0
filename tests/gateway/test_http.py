import json

import pytest
from openapi_spec_validator import validate

from covey.gateway import Principal, Tokens, metrics, serve
from covey.protocol import ConfigError, LaunchError
from tests.consensus.voters import DAYS, PROOF, QUESTION, make_judge, script
from tests.gateway.visitors import bearer, client, heard, refusal, visiting
from tests.support import eventually

SUM = {"terms": [{"value": 2}, {"value": 3}]}
OPERATOR = bearer("operator")


async def test_a_call_gives_its_result_or_an_error_with_the_cause(http, fleet):
    pretty = "\ufeff" + json.dumps(SUM, indent=2).replace("\n", "\r\n")
    assert (await http.post("/v1/call/desk/add", content=pretty)).json() == 5
    assert (await http.post("/v1/call/desk-0/echo?key=k&timeout=9")).json() is None
    for url, body, expected, cause in [
        ("desk/add", '{"terms": [{"value": "2"}]}', (422, "InvalidPayload"), "terms[0].value"),
        ("desk/add", "{oops", (422, "InvalidPayload"), "malformed"),
        ("desk/echo", "[" * 300 + "]" * 300, (422, "InvalidPayload"), "nested"),
        ("desk/add?timeout=soon", "1", (422, "InvalidPayload"), "timeout"),
        ("desk/add?timout=1", "1", (422, "InvalidPayload"), "It takes: timeout, key"),
        ("dsk/add", "1", (404, "UnknownTarget"), "Did you mean 'desk'?"),
        ("desk/ad", "1", (404, "UnknownMethod"), "Did you mean 'add'?"),
        ("desk/fail", '"no ink"', (502, "ValueError"), "no ink"),
        ("desk/hold?timeout=0.01", '"x"', (504, "CallTimeout"), "desk"),
        ("desk", "1", (404, "NotFound"), "openapi.json"),
    ]:
        response = await http.post(f"/v1/call/{url}", content=body)
        assert refusal(response) == expected
        assert cause in response.json()["error"]["message"]
    assert refusal(await http.get("/v1/call/desk/add")) == (405, "WrongMethod")
    run = {"role": "orders", "input": {"item": "tea"}, "thread_id": "x" * 2000}
    assert refusal(await http.post("/v1/runs", json=run)) == (413, "LimitExceeded")
    assert sum(fleet.stats.table[metrics.REQUESTS]["call", "200"][:-1]) == 2


async def test_a_stream_ends_with_a_final_event_even_when_its_handler_fails(http):
    events = await heard(http, "POST", "/v1/stream/desk/count", json=2)
    assert [(e.event, e.json()) for e in events] == [("chunk", 0), ("chunk", 1), ("end", None)]
    *chunks, last = await heard(http, "POST", "/v1/stream/desk/count", json=-2)
    assert len(chunks) == 2 and last.event == "error"
    assert last.json()["error"] == {"type": "ValueError", "message": "it went wrong", "status": 502}
    forgery = "a\n\nevent: end\ndata: 1\r\n\u2028"
    events = await heard(http, "POST", "/v1/stream/desk/echo", json=forgery)
    assert [event.json() for event in events] == [forgery, None]


async def test_by_default_it_is_on_loopback_and_needs_the_token_in_its_link(fleet, monkeypatch):
    monkeypatch.delenv("COVEY_GATEWAY_TOKEN", raising=False)
    async with serve(fleet, port=0) as serving, client(serving.url) as http:
        assert serving.link.startswith("http://127.0.0.1:")
        for headers in ({}, {"authorization": ""}, {"authorization": "Basic b3BlcmF0b3I="}):
            response = await http.post("/v1/call/desk/add", json=SUM, headers=headers)
            assert refusal(response) == (401, "Unauthenticated")
        right = {"authorization": f"bearer {serving.link.partition('#token=')[2]}"}
        assert len((await http.get("/v1/members", headers=right)).json()) == 3
        with pytest.raises(LaunchError, match="cannot listen"):
            await serve(fleet, port=http.base_url.port).__aenter__()
    monkeypatch.setenv("COVEY_GATEWAY_TOKEN", "short")
    with pytest.raises(ConfigError, match="16 or more"):
        await serve(fleet, port=0).__aenter__()


async def test_only_health_checks_and_the_consoles_files_need_no_token(http):
    paths = (await http.get("/openapi.json", headers=OPERATOR)).json()["paths"]
    for path, operations in paths.items():
        for method, operation in operations.items():
            stranger = await http.request(method, path, headers={"authorization": ""})
            assert refusal(stranger) == (401, "Unauthenticated")
            if operation["security"] == [{"token": ["operate"]}]:
                assert refusal(await http.request(method, path)) == (403, "Forbidden")
    for path in ("/", "/console/main.js", "/console/plotly.js", "/healthz", "/readyz"):
        assert (await http.get(path, headers={"authorization": ""})).status_code == 200
    assert refusal(await http.get("/console/..%2Fapp.py")) == (404, "NotFound")


async def test_another_site_cannot_ride_on_an_authenticator_that_reads_cookies(fleet):
    async def by_cookie(request):
        return Principal(request.cookies["name"], allow=["desk"]) if request.cookies else None

    async with visiting(fleet, by_cookie, origins=["https://app.example"]) as http:

        async def post(origin):
            headers = {"cookie": "name=ada", "origin": origin}
            return await http.post("/v1/call/desk/add", json=SUM, headers=headers)

        for origin in ("https://other.example", "null", "http://127.0.0.1:1"):
            assert refusal(await post(origin)) == (403, "Forbidden")
        assert (await post(str(http.base_url).rstrip("/"))).json() == 5
        invited = await post("https://app.example")
        assert invited.headers["access-control-allow-origin"] == "https://app.example"
        broken = await http.get("/v1/fleet", headers={"cookie": "other=1"})
        assert refusal(broken) == (500, "InternalError") and "name" not in broken.text


async def test_a_principal_reaches_only_what_it_is_allowed(http):
    guest = bearer("guest")
    assert (await http.post("/v1/call/desk-0/add", json=SUM, headers=guest)).json() == 5
    for url, body in [
        ("/v1/call/desk/echo", 1),
        ("/v1/stream/desk-0/count", 1),
        ("/v1/tasks", {"role": "desk", "method": "echo"}),
        ("/v1/runs", {"role": "orders", "input": {}}),
        ("/v1/chat/assistant", {"text": "hello"}),
        ("/v1/ask/assistant", {"text": "hello"}),
        ("/v1/decisions", {"voters": "desk", "question": "?"}),
    ]:
        assert refusal(await http.post(url, json=body, headers=guest)) == (403, "Forbidden")
    roles = (await http.get("/v1/fleet", headers=guest)).json()["roles"]
    assert roles == {
        "desk": {
            "ready": 1,
            "asleep": False,
            "methods": {"add": {}},
            "chats": False,
            "keeps_threads": False,
        }
    }
    keys = [
        (await http.post("/v1/call/desk/key", headers={"idempotency-key": "1", **bearer(n)})).json()
        for n in ("ada", "ada", "bob")
    ]
    assert keys[0] == keys[1] != keys[2]
    with pytest.raises(ConfigError, match="not one string"):
        Tokens({"0123456789abcdef": Principal("eve", allow="desk")})


async def test_a_task_is_followed_to_its_result_and_is_private(http, signs):
    work = {"role": "desk", "method": "hold", "payload": "job", "id": "a/b c"}
    id = (await http.post("/v1/tasks", json=work)).json()["id"]
    assert (await http.post("/v1/tasks", json=work)).json()["id"] == id == "~ada~a/b c"
    assert refusal(await http.post("/v1/tasks", json=work | {"payload": "other"}))[0] == 409
    url = f"/v1/tasks/{id.replace('/', '%2F')}"
    assert refusal(await http.get(url, headers=bearer("bob"))) == (404, "UnknownTask")
    assert refusal(await http.get(f"{url}/result?timeout=0.01")) == (504, "CallTimeout")
    signs["job"].set()
    *statuses, end = await heard(http, "GET", f"{url}/events")
    assert statuses[-1].json()["state"] == "done" and (end.event, end.json()) == ("end", "job")
    assert (await http.get(f"{url}/result", headers=OPERATOR)).json() == "job"

    later = {"role": "desk", "method": "echo", "delay": 600}
    url = f"/v1/tasks/{(await http.post('/v1/tasks', json=later)).json()['id']}"
    assert (await http.post(f"{url}/cancel")).json() == {"tasks": 1}
    assert refusal(await http.get(f"{url}/result")) == (409, "TaskCancelled")


async def test_a_task_has_a_tenant_of_its_principal_and_is_rescheduled(http):
    work = {"role": "desk", "method": "echo", "payload": 7, "id": "t", "delay": 600}
    work |= {"tenant": "acme", "priority": 3}
    first, again = [(await http.post("/v1/tasks", json=work)).json() for _ in range(2)]
    assert (first["created"], again["created"]) == (True, False)
    url = f"/v1/tasks/{first['id']}"
    status = (await http.get(url)).json()
    assert (status["tenant"], status["priority"]) == ("~ada~acme", 3)
    assert refusal(await http.post(f"{url}/reschedule", json={"delay": -1})) == (422, "ConfigError")
    assert (await http.post(f"{url}/reschedule", json={"delay": 0})).json() == {"tasks": 1}
    assert (await http.get(f"{url}/result")).json() == 7


async def test_a_principal_cannot_escape_its_caps_by_naming_no_tenant_or_another(http):
    async def tenant_of(name, **named):
        work, headers = {"role": "desk", "method": "echo", **named}, bearer(name)
        answer = await http.post("/v1/tasks", json=work, headers=headers)
        if answer.is_error:
            return refusal(answer)
        return (await http.get(f"/v1/tasks/{answer.json()['id']}", headers=headers)).json()[
            "tenant"
        ]

    assert [await tenant_of(name) for name in ("bob", "ada", "operator")] == ["~bob~", "~ada~", ""]
    assert await tenant_of("bob", tenant="") == "~bob~"
    assert await tenant_of("bob", tenant="other") == (403, "Forbidden")
    assert await tenant_of("bob", priority=1) == (403, "Forbidden")
    assert await tenant_of("bob", priority=-1) == "~bob~"


async def test_a_dead_letter_is_listed_without_its_traceback_and_retried(http, signs):
    work = {"role": "desk", "method": "fail", "payload": "no ink", "retries": 0}
    url = f"/v1/tasks/{(await http.post('/v1/tasks', json=work)).json()['id']}"
    assert (await heard(http, "GET", f"{url}/events"))[-1].event == "error"
    listed = await http.get("/v1/tasks?state=failed", headers=OPERATOR)
    assert listed.json()[0]["error"] == "ValueError: no ink" and "Traceback" not in listed.text
    assert (await http.get("/v1/queues", headers=OPERATOR)).json()[0]["failed"] == 1
    signs["mended"].set()
    assert (await http.post("/v1/queues/desk/fail/retry", headers=OPERATOR)).json() == {"tasks": 1}
    assert (await http.get(f"{url}/result")).json() == "mended"


async def test_tasks_and_threads_are_listed_newest_first_however_many_there_are(http, fleet):
    async def listed(url, field):
        return [found[field] for found in (await http.get(url, headers=OPERATOR)).json()]

    async def at_rest():
        return not (await fleet.work.page("runs", state="running"))[0]

    oldest = await fleet.submit("desk", "echo", id="oldest", delay=600)
    for number in range(70):
        await fleet.submit("desk", "echo", id=f"{number}th")
        await fleet.call("orders", "invoke", {"input": {"item": "tea"}, "thread_id": str(number)})
        await eventually(at_rest)
    await fleet.submit_many("desk", "echo", range(12), prefix="batch")
    await oldest.cancel()
    tasks = [*(f"batch-{n}" for n in range(11, -1, -1)), *(f"{n}th" for n in range(69, -1, -1))]
    for limit in (1, 14, 70, 1000):
        assert await listed(f"/v1/tasks?limit={limit}", "id") == [*tasks, "oldest"][:limit]
        threads = await listed(f"/v1/threads?limit={limit}", "thread_id")
        assert threads == [str(number) for number in range(69, -1, -1)][:limit]
    assert await listed("/v1/tasks?state=cancelled", "id") == ["oldest"]
    cursor = (await http.get("/v1/threads?prefix=6&limit=9", headers=OPERATOR)).headers[
        "next-cursor"
    ]
    assert await listed(f"/v1/threads?prefix=6&cursor={cursor}", "thread_id") == ["60", "6"]


async def test_anyone_may_hold_a_vote_but_only_an_operator_opens_a_topic(start_fleet):
    poll = {"voters": "judge", "question": QUESTION, "options": DAYS}
    poll["context"] = script(PROOF, PROOF, "Friday")
    async with start_fleet(make_judge(), replicas=3) as fleet, visiting(fleet) as http:
        decision = (await http.post("/v1/decisions", json=poll)).json()
        assert decision["answer"] == "Tuesday"
        poll["topic"] = "ferries"
        assert refusal(await http.post("/v1/decisions", json=poll)) == (403, "Forbidden")
        assert (await http.post("/v1/decisions", json=poll, headers=OPERATOR)).is_success
        assert (await http.post("/v1/decisions", json=poll)).is_success
        assert refusal(await http.post("/v1/decisions", json=poll | {"rounds": 0}))[0] == 422
        url = f"/v1/decisions/{decision['id']}"
        await http.post(f"{url}/confirm", json={"truth": "tuesday"}, headers=OPERATOR)
        assert (await http.get(url, headers=OPERATOR)).json()["truth"] == "Tuesday"
        assert len((await http.get("/v1/decisions", headers=OPERATOR)).json()) == 3


async def test_the_openapi_document_is_valid_and_has_each_handlers_types(http):
    document = (await http.get("/openapi.json")).json()
    validate(document)
    add = document["paths"]["/v1/call/desk/add"]["post"]
    assert add["summary"] == "Add the terms."
    payload = add["requestBody"]["content"]["application/json"]["schema"]
    term = payload["properties"]["terms"]["items"]["$ref"].rpartition("/")[2]
    assert document["components"]["schemas"][term]["properties"] == {"value": {"type": "integer"}}
    chunks = document["paths"]["/v1/stream/desk/count"]["post"]["responses"]["200"]["content"]
    assert chunks == {"text/event-stream": {"schema": {"type": "integer"}}}
    assert "/v1/call/orders/start" not in document["paths"]


async def test_a_call_whose_client_leaves_is_cancelled(http, signs):
    with pytest.raises(Exception, match=r"^$|timed out"):
        await http.post("/v1/call/desk/hold", json="x", timeout=0.05)
    await eventually(signs["x ended"].is_set)


async def test_operators_list_pause_and_trigger_schedules(http, fleet):
    await fleet.schedules.set("daily", "desk.echo", "hi", cron="@daily")
    assert (await http.get("/v1/schedules")).status_code == 403
    assert (await http.post("/v1/schedules/daily/pause", headers=OPERATOR)).json()["paused"]
    assert (await http.get("/v1/schedules", headers=OPERATOR)).json()[0]["next"] is None
    assert (await http.post("/v1/schedules/daily/resume", headers=OPERATOR)).json()["next"]
    id = (await http.post("/v1/schedules/daily/trigger", headers=OPERATOR)).json()["id"]
    assert (await http.get(f"/v1/tasks/{id}/result", headers=OPERATOR)).json() == "hi"
    missing = await http.post("/v1/schedules/dayly/pause", headers=OPERATOR)
    assert refusal(missing) == (404, "UnknownSchedule")
