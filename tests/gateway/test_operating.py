"""What the console needs of the API: one answer to a pause, causes of failure, and pages."""

import asyncio
import inspect
import re

import pytest

from covey.agents import memory
from covey.agents.memory.service import Options
from covey.cli.runs import show
from covey.consensus import decide
from covey.gateway.routes.markdown import MarkdownElement, parse
from covey.protocol import RemoteError, decode, encode
from covey.workflows import Command, InvalidAnswer, RunFailed, Runs
from covey.workflows.fleet.accepting import RunRequest, accept
from tests.consensus.voters import DAYS, make_judge, script
from tests.gateway import desk, office
from tests.gateway.visitors import bearer, refusal, visiting
from tests.support import eventually

OPERATOR = bearer("operator")


@pytest.fixture
async def fleet(start_fleet):
    async with start_fleet(
        desk.desk, office.signing(), office.scanning().as_agent("scanning")
    ) as fleet:
        yield fleet


async def walk(http, url):
    items, cursor = [], None
    while cursor != "":
        query = dict(part.split("=") for part in url.partition("?")[2].split("&"))
        query |= {"cursor": cursor} if cursor else {}
        response = await http.get(url.partition("?")[0], params=query, headers=OPERATOR)
        items += response.raise_for_status().json()
        cursor = response.headers.get("next-cursor", "")
    return items


async def test_of_two_answers_to_a_pause_one_is_refused_and_told_the_winner_for_good(fleet, http):
    runs = Runs(fleet)
    first, second = (await runs.wait(await runs.start("signing", {}, thread_id="t"))).interrupts
    await fleet.tasks.pause("signing")  # Neither answer can be taken in before the other comes.
    sent = (runs.resume("t", answer, pause=first.id) for answer in (True, False))
    outcomes = await asyncio.gather(*sent, return_exceptions=True)
    (loser,) = [outcome for outcome in outcomes if isinstance(outcome, InvalidAnswer)]
    won = outcomes[1] is loser
    assert f"already answered with {str(won).lower()}." in str(loser)
    assert loser.pauses == [second.id]

    last = await runs.resume("t", False, pause=second.id)
    await fleet.tasks.resume("signing")
    assert (await runs.wait(last)).values["log"] == [f"finance: {won}", "legal: False"]
    body = {"answer": not won, "pause": first.id}
    late = await http.post("/v1/threads/t/resume", json=body, headers=OPERATOR)
    assert refusal(late) == (409, "InvalidAnswer") and f"with {str(won).lower()}." in late.text
    assert (await http.get(f"/v1/threads/t/answers/{first.id}", headers=OPERATOR)).json() is won


async def test_answers_that_two_clients_store_with_no_replica_up_have_one_winner(fleet):
    runs = Runs(fleet)
    pause = (await runs.wait(await runs.start("signing", {}, thread_id="t"))).interrupts[0]
    await fleet.tasks.pause("signing")

    def answer(value):
        request = RunRequest(decode(encode(Command(resume={pause.id: value}))), "t")
        return accept(Runs(fleet).saver, "signing", request, f"run-{value}")

    outcomes = await asyncio.gather(*map(answer, range(6)), return_exceptions=True)
    assert sum(isinstance(outcome, InvalidAnswer) for outcome in outcomes) == 5
    assert len((await runs.summary("t")).runs) == 1


async def test_a_failed_run_names_its_send_and_subgraph_step_and_is_resumed_in_bulk(
    fleet, http, signs, capsys
):
    runs = Runs(fleet)
    for thread in ("scan-1", "scan-2", "other"):
        run = await runs.start("scanning", {"pages": [1, 2, 3]}, thread_id=thread, owner="ada")
        with pytest.raises(RunFailed):
            await runs.wait(run)
    found = (await http.get("/v1/threads/scan-1/inspection", headers=OPERATOR)).json()
    outer, inner = found["failed"]
    assert (outer["node"], outer["send"], outer["argument"]) == ("read", 2, {"page": 2})
    assert (inner["path"], inner["node"], inner["step"]) == (["read"], "recognise", 2)
    assert "in recognise" in inner["traceback"] and inner["error"] == "OSError: page 2 is torn"
    assert [task["send"] for task in found["finished"]] == [1, 3]
    assert "Traceback" not in (await http.get("/v1/threads/scan-1/inspection")).text
    assert (await http.get("/v1/thread-counts", headers=bearer("bob"))).json()["failed"] == 0

    await inspect.unwrap(show.callback)(fleet, "scan-1", 5, None, False)
    shown = capsys.readouterr().out
    assert "failed  read > recognise, step 2: OSError: page 2 is torn" in shown
    assert "in recognise" in shown and "done    read, Send 3, step 1" in shown

    signs["mended"].set()
    resumed = await http.post("/v1/failed-threads/resume", json={"prefix": "sc"}, headers=OPERATOR)
    assert resumed.json() == {"resumed": 2, "refused": 0, "reasons": {}}
    assert (await runs.summary("other")).status == "failed"


async def test_a_resume_that_does_not_fit_the_graph_shows_that_error(start_fleet):
    compiled = office.scanning()
    async with start_fleet(compiled.as_agent("scanning")) as fleet:
        runs = Runs(fleet)
        with pytest.raises(RunFailed):
            await runs.wait(await runs.start("scanning", {"pages": [2]}, thread_id="t"))
        del compiled.graph.nodes["read"]  # as a deployment might
        with pytest.raises(RunFailed):
            await runs.wait(await runs.resume("t"))
        assert (await runs.summary("t")).error.startswith("GraphMismatch")


async def test_tasks_and_events_are_paged_and_filtered(fleet, http):
    batch = await fleet.submit_many("desk", "echo", range(70), prefix="é")
    assert len([result async for result in batch.results()]) == 70
    task = await fleet.submit("desk", "fail", "no ink", id="last", retries=0)
    with pytest.raises(RemoteError):
        await task.result()
    for query, count in [("", 71), ("&state=done", 70), ("&prefix=é-6", 11)]:
        for order in ("changed", "oldest"):
            ids = [t["id"] for t in await walk(http, f"/v1/tasks?order={order}&limit=9{query}")]
            assert len(ids) == len(set(ids)) == count
    assert (await walk(http, "/v1/tasks?order=changed"))[0]["id"] == "last"
    details = await http.get("/v1/tasks/last/details", headers=OPERATOR)
    assert details.json()["payload"] == "no ink" and "Traceback" in details.text
    assert refusal(await http.get("/v1/tasks/last/details"))[0] == 403

    for number in range(40):
        fleet.emit("noise" if number else "rare", number=number)

    async def counted():
        return (await http.get("/v1/event-counts", headers=OPERATOR)).json().get("noise") == 39

    await eventually(counted)
    events = await walk(http, "/v1/event-log?kinds=rare,noise&limit=7")
    assert [event["details"]["number"] for event in events] == [*range(39, -1, -1)]
    assert len(await walk(http, "/v1/event-log?text=RARE")) == 1


async def test_decisions_are_paged_filtered_and_counted(start_fleet):
    async with start_fleet(make_judge()) as fleet, visiting(fleet) as http:
        ids, context = [], script("Monday")
        for n in range(5):
            made = await decide(
                fleet, "judge", f"Day{n}?", DAYS, context=context, topic=f"t{n % 2}"
            )
            ids.append(made.id)
        for query, expected in {
            "": ids[::-1],
            "&topic=t0": ids[::-2],
            "&text=DAY3": [ids[3]],
            f"&text={ids[1]}": [ids[1]],
        }.items():
            assert [d["id"] for d in await walk(http, f"/v1/decisions?limit=2{query}")] == expected
        for query, count in {"": 5, "?topic=t1": 2}.items():
            assert (await http.get(f"/v1/decision-count{query}", headers=OPERATOR)).json() == count


async def test_names_that_come_close_are_a_field_of_the_error(start_fleet):
    name = """Ada "Did you mean 'x'" O'Neil"""
    async with start_fleet(memory.role(Options())) as fleet, visiting(fleet) as http:
        await fleet.call("memory", "write", memory.Change([memory.Fact(name, "in", "Rome")]))
        response = await http.post("/v1/call/memory/search", json={"start": name + "l"})
        assert response.json()["error"]["suggestions"] == [name]


@pytest.mark.parametrize(
    "text",
    [
        office.MARKUP,
        "<script>alert(1)</script>",
        "[a](javascript:alert(1)) [b]( JaVaScRiPt:x) [c](data:text/html,x)",
        "[d](/v1/x) [e](//example.com)",
        "<javascript:alert(1)> [a][r]\n\n[r]: vbscript:x",
        "![a](data:image/png;base64,AAAA)",
        "*" * 4000 + "a" + "*" * 4000,
    ],
    ids=range(7),
)
def test_markdown_lets_through_no_html_script_link_or_image(text):
    tree = encode(parse(text)).decode()
    assert set(re.findall(r'"tag":"(\w+)"', tree)) <= {"div", "p"}


def test_a_remote_image_becomes_a_link():
    (paragraph,) = parse("![plan](https://example.com/a.png)").children
    assert paragraph.children == [MarkdownElement("a", ["plan"], "https://example.com/a.png")]
