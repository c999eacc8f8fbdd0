from covey.agents import ModelAgent, Supervisor, show_chart
from covey.runtime import connect
from tests.agents.provider import Provider, call
from tests.gateway.visitors import bearer, heard, listening, refusal, visiting

BOB, OPERATOR = bearer("bob"), bearer("operator")


async def start(http, thread="t", **input):
    body = {"role": "orders", "input": input, "thread_id": thread}
    return url_of(await http.post("/v1/runs", json=body))


def url_of(started):
    assert started.status_code == 202, started.text
    return "/v1/threads/{thread_id}/runs/{run_id}".format(**started.json())


async def test_a_signal_is_sent_once_for_each_key(http):
    await start(http, item="ink")
    signal, key = {"name": "paid", "value": 1}, {"idempotency-key": "k"}
    first = await http.post("/v1/threads/t/signal", json=signal, headers=key)
    again = await http.post("/v1/threads/t/signal", json=signal | {"idempotency_key": "k"})
    assert (first.json(), again.json()) == ({"sent": True}, {"sent": False})
    assert (await http.get("/v1/threads/t")).json()["signals"] == 1
    assert refusal(await http.post("/v1/threads/u/signal", json=signal)) == (404, "UnknownThread")


async def test_a_run_is_streamed_paused_and_resumed(http):
    events = await heard(http, "GET", await start(http, item="ink") + "/events")
    (update,) = [event.json() for event in events if event.event == "updates"]
    assert (update["node"], update["data"]) == ("draft", {"log": ["drafted ink"]})
    assert all({"agent", "parent", "attempt"} <= event.json().keys() for event in events)
    assert (events[-1].event, events[-1].json()["data"]["status"]) == ("end", "paused")
    (pause,) = (await http.get("/v1/threads/t")).json()["interrupts"]
    assert pause["value"] == "Ship ink?"

    answer = {"answer": "yes", "pause": pause["id"]}
    result = (await http.get(url_of(await http.post("/v1/threads/t/resume", json=answer)))).json()
    assert result["values"]["log"] == ["drafted ink", "reviewed: yes", "shipped"]
    assert refusal(await http.post("/v1/threads/t/resume", json=answer)) == (409, "InvalidAnswer")
    latest, earlier = (await http.get("/v1/threads/t/history?limit=2")).json()
    before = latest["config"]["configurable"]["checkpoint_id"]
    assert (await http.get(f"/v1/threads/t/history?before={before}")).json()[0] == earlier
    assert (await http.delete("/v1/threads/t")).is_success
    assert refusal(await http.get("/v1/threads/t/state")) == (404, "UnknownThread")


async def test_a_failed_or_cancelled_run_ends_its_stream_with_the_cause(http):
    run = await start(http, item="nothing")
    ending = (await heard(http, "GET", f"{run}/events"))[-1].json()["data"]
    assert ending["error"] == {"type": "ValueError", "message": "there is nothing to order"}
    assert refusal(await http.get(run)) == (502, "ValueError")

    run = await start(http, "u", item="tea", ticks=2)
    async with listening(http, "GET", f"{run}/events") as events:
        await anext(events)
        assert (await http.post("/v1/threads/u/cancel")).json()["status"] == "cancelled"
        assert [event async for event in events][-1].json()["data"]["status"] == "cancelled"
    assert refusal(await http.get("/v1/threads/u/runs/none/events")) == (404, "UnknownThread")


async def test_a_stream_goes_on_through_another_gateway_with_no_gap_or_repeat(fleet, http, signs):
    url, first = await start(http, item="tea", ticks=40) + "/events", []
    async with connect(fleet.url, fleet=fleet.name) as other:
        gateway = visiting(other)
        port = (await gateway.__aenter__()).base_url.port
        async with listening(http, "GET", f"http://127.0.0.1:{port}{url}") as events:
            while len(first) < 10:
                first.append(await anext(events))
            await gateway.__aexit__(None, None, None)
            *more, closing = [event async for event in events]
    assert (closing.event, closing.json()["error"]["status"]) == ("error", 503)
    first += more
    signs["halfway"].set()
    rest = await heard(http, "GET", url, headers={"last-event-id": first[-1].id})
    assert [e.json()["data"] for e in first + rest if e.event == "custom"] == list(range(40))

    whole = [(event.id, event.data) for event in await heard(http, "GET", url)]
    assert [(event.id, event.data) for event in first + rest] == whole
    for cut in range(0, len(whole) - 1, 5):
        again = await heard(http, "GET", url, headers={"last-event-id": whole[cut][0]})
        assert [(event.id, event.data) for event in again] == whole[cut + 1 :]
    assert (await http.get(url, headers={"last-event-id": whole[-1][0]})).status_code == 204
    assert refusal(await http.get(url, headers={"last-event-id": "x"}))[0] == 422


async def test_threads_runs_and_pauses_belong_to_their_principal(http):
    run = await start(http, item="ink")
    await http.get(run)
    for method, url in [
        *(("GET", url) for url in (run, f"{run}/events")),
        *(("GET", f"/v1/threads/t{part}") for part in ("", "/state", "/history")),
        *(("POST", f"/v1/threads/t/{verb}") for verb in ("resume", "cancel")),
        ("DELETE", "/v1/threads/t"),
    ]:
        assert refusal(await http.request(method, url, headers=BOB)) == (404, "UnknownThread")
    assert (await http.get("/v1/threads", headers=BOB)).json() == []

    request = {"input": {"item": "tea"}, "thread_id": "t"}
    taken = await http.post("/v1/runs", json={"role": "orders", **request}, headers=BOB)
    assert refusal(taken) == (409, "ThreadTaken")
    for url, body in [
        ("/v1/call/orders/invoke", request),
        ("/v1/stream/orders-0/stream", request),
        ("/v1/call/assistant/ask", {"thread": "t"}),
        ("/v1/tasks", {"role": "orders", "method": "start", "payload": request}),
        ("/v1/runs", {"role": "orders", "input": {"__covey__": "Command", "goto": "ship"}}),
        ("/v1/runs", {"role": "orders", "input": {}, "context": {"user": "ada"}}),
    ]:
        assert refusal(await http.post(url, json=body, headers=BOB)) == (403, "Forbidden")

    await http.get(
        url_of(await http.post("/v1/threads/t/resume", json={"answer": 1}, headers=OPERATOR))
    )
    (thread,) = (await http.get("/v1/threads")).json()
    assert (thread["owner"], thread["status"]) == ("ada", "done")


async def test_a_chat_streams_remembers_its_thread_and_can_be_taken_up_again(http):
    async with http.stream(
        "POST", "/v1/chat/assistant", json={"text": "a b", "thread": "c/1"}
    ) as r:
        location = r.headers["location"]
    events = await heard(http, "GET", location)
    assert "".join(e.json()["text"] for e in events if e.event == "token") == "Turn 1: a b"
    assert [e.json()["reply"]["text"] for e in events if e.event == "reply"] == ["Turn 1: a b"]

    ask = {"text": "refund", "thread": "c/1"}
    assert refusal(await http.post("/v1/ask/assistant", json=ask, headers=BOB))[0] == 409
    (pause,) = (await http.post("/v1/ask/assistant", json=ask)).json()["pauses"]
    ask = {"thread": "c/1", "answers": {pause["id"]: True}}
    reply = (await http.post("/v1/ask/assistant", json=ask)).json()
    assert reply["text"] == "Turn 2: refund approved"
    assert refusal(await http.post("/v1/ask/assistant", json={"text": " "}))[0] == 422

    plain = await heard(http, "POST", "/v1/chat/desk", json={"text": "hello"})
    assert [event.event for event in plain] == ["token", "reply", "end"]


async def test_a_supervisors_stream_tags_its_workers_tool_calls_and_blocks(start_fleet):
    async with Provider() as leading, Provider() as working:
        leading.script = lambda request: (
            "All well."
            if not request.schema
            else {"next": "finish" if "Drawn" in request.text else "analyst", "message": "Draw."}
        )
        chart = {"kind": "pie", "title": "", "labels": ["a"], "series": {"s": [1]}}
        working.script = [call("show_chart", **chart), "Drawn."]
        lead = Supervisor("lead", workers=["analyst"], **leading.options)
        analyst = ModelAgent("analyst", tools=[show_chart], **working.options)
        async with start_fleet(lead, analyst) as fleet, visiting(fleet) as http:
            events = await heard(http, "POST", "/v1/chat/lead", json={"text": "How are sales?"})
    tags = {(e.event, *map(e.json().get, ("agent", "parent", "attempt"))) for e in events}
    assert {(kind, "analyst", "lead", 1) for kind in ("token", "tool_call", "block")} <= tags
    assert {
        (kind, "lead", "", 1) for kind in ("handoff", "updates", "token", "reply", "end")
    } <= tags


async def test_a_run_or_a_chat_that_names_no_tenant_is_its_principal_s(fleet, http):
    for role in ("orders", "assistant"):
        await fleet.tasks.pause(role)
    body = {"role": "orders", "input": {"item": "ink"}}
    url_of(await http.post("/v1/runs", json=body, headers=BOB))
    async with http.stream("POST", "/v1/chat/assistant", json={"text": "a"}, headers=BOB):
        for role in ("orders", "assistant"):
            tickets = fleet.tasks.storage.queue.stored(f"*.{role}.>")
            assert [ticket.tenant async for _, _, ticket in tickets] == ["~bob~"]
    for ahead in ({"tenant": "other"}, {"priority": 1}):
        refused = await http.post("/v1/runs", json=body | ahead, headers=BOB)
        assert refusal(refused) == (403, "Forbidden")


async def test_a_run_has_its_priority_and_a_tenant_of_its_principal_s_own(fleet, http):
    await fleet.tasks.pause("orders")
    body = {"role": "orders", "input": {"item": "ink"}, "priority": 7, "tenant": "acme"}
    url_of(await http.post("/v1/runs", json=body))
    (ticket,) = [each async for _, _, each in fleet.tasks.storage.queue.stored("*.orders.>")]
    assert (ticket.priority, ticket.tenant) == (7, "~ada~acme")
    assert (await http.post("/v1/runs", json=body | {"priority": 1001})).status_code in (400, 422)
