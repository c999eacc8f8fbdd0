import asyncio

import pytest

from covey.agents import Approval, Ask, ModelAgent, Reply, Supervisor, Table, converse
from covey.agents.chat import BlockShown, HandedOff, TextWritten, ToolCalled, Usage
from covey.protocol import ConfigError
from covey.runtime import Agent, FleetConfig, ReplicaRange, RoleConfig
from covey.workflows import RunCancelled, Runs
from tests.agents.provider import call
from tests.agents.talking import answer, ask, listen, of
from tests.support import eventually

TABLE = Table(["n"], [[7]])


def to(worker, message=""):
    return {"next": worker, "message": message}


def refund() -> str:
    return "paid"


def email() -> str:
    return "sent"


def worker(role, work=lambda text: "Done."):
    agent = Agent(role)

    @agent.handler
    async def ask(text: str) -> str | Reply:
        """Does its part."""
        result = work(text)
        return await result if asyncio.isfuture(result) else result

    return agent


async def test_workers_report_back_and_the_thread_remembers(start_fleet, provider):
    briefs = []
    data = worker("data", lambda text: Reply("Seven.", [TABLE]))
    words = worker("words", lambda text: briefs.append(text) or "Sept.")
    lead = Supervisor("lead", workers=["data", "words", "absent"], **provider.options)
    provider.script = [to("data", "Count."), to("words", "Translate."), to("finish"), to("finish")]
    async with start_fleet(lead, data, words) as fleet:
        events = await listen(fleet, "lead", "How many?", thread="t")
        await ask(fleet, "lead", "Sure?", thread="t")
        history = [state.metadata["nodes"] async for state in Runs(fleet).history("t")]
    reply, (first, *_, later) = events[-1].reply, provider.requests
    assert [(h.to, h.task) for h in of(HandedOff, events)] == [
        ("data", "Count."),
        ("words", "Translate."),
    ]
    assert [(r.worker, r.text) for r in reply.reports] == [("data", "Seven."), ("words", "Sept.")]
    assert (reply.text, reply.blocks, reply.usage) == ("Sept.", [TABLE], {"lead": Usage(3, 30, 15)})
    assert [(b.agent, b.parent, b.block) for b in of(BlockShown, events)] == [
        ("data", "lead", TABLE)
    ]
    assert first.schema["properties"]["next"]["enum"] == ["data", "words", "finish"]
    assert "- data: Does its part." in first.text and "absent" not in first.text
    assert "How many?" in briefs[0] and "Seven." in briefs[0] and briefs[0].endswith("Translate.")
    assert "Earlier request: How many?" in later.question and "Seven." in later.question
    assert history[-2:1:-1] == [
        [n] for n in ("supervisor", "data", "supervisor", "words", "supervisor")
    ]


async def test_the_roster_follows_who_is_alive(start_fleet, provider):
    provider.script = lambda request: to("finish", "No need.")
    async with start_fleet(Supervisor("lead", workers="late", **provider.options)) as fleet:
        assert "No worker is running" in (await ask(fleet, "lead", "Go.")).reason
        async with start_fleet(worker("late"), name=fleet.name):
            assert (await ask(fleet, "lead", "Go.")).text == "No need."
        assert (await ask(fleet, "lead", "Go.")).status == "stopped"


async def test_a_worker_that_is_asleep_is_offered_and_woken(start_fleet, provider):
    provider.script = [to("desk", "Shout."), to("finish")]
    role = RoleConfig(run="tests.gateway.desk:desk", replicas=ReplicaRange(max=1, cooldown=0.2))
    lead = Supervisor("lead", workers="desk", **provider.options)
    async with start_fleet(FleetConfig(agents={"desk": role})) as fleet:
        async with start_fleet(lead, name=fleet.name):
            await eventually(lambda: not fleet.members("desk"))
            assert "SHOUT." in (await ask(fleet, "lead", "Go.")).text


async def test_a_bad_choice_is_retried_with_the_names_listed(start_fleet, provider):
    sloppy = 'Sure:\n```json\n{"next": " DATA "}\n```'
    provider.script = [to("nobody"), "data, I think", sloppy, *["?"] * 3]
    lead = Supervisor("lead", workers={"data": "Counts."}, **provider.options)
    async with start_fleet(lead, worker("data")) as fleet:
        reply = await ask(fleet, "lead", "How many?")
    assert provider.requests[1].question.endswith("must be one of: data, finish.")
    assert [(report.task, report.text) for report in reply.reports] == [("How many?", "Done.")]
    assert (reply.status, len(provider.requests)) == ("stopped", 6) and "3 tries" in reply.reason


@pytest.mark.parametrize(
    ("tasks", "limit", "reason"),
    [
        (["Count.", "Sum.", "count"], {}, "same task again"),
        ("abc", {"max_steps": 2}, "limit of 2 steps"),
        ("abc", {"token_budget": 40}, "budget of 40"),
    ],
)
async def test_a_loop_stops_with_its_reason_and_partial_results(
    start_fleet, provider, tasks, limit, reason
):
    provider.script = [to("data", task) for task in tasks]
    lead = Supervisor("lead", workers="data", **limit, **provider.options)
    async with start_fleet(lead, worker("data", lambda _: Reply("Part.", [TABLE]))) as fleet:
        reply = await ask(fleet, "lead", "Go.")
    assert reply.status == "stopped" and reason in reply.reason
    assert (reply.text, reply.blocks, len(reply.reports)) == ("Part.\n\nPart.", [TABLE] * 2, 2)


async def test_a_worker_gets_only_what_is_left_of_the_token_budget(start_fleet, provider):
    provider.script = lambda request: to("data", "Loop.") if request.schema else call("tick")
    lead = Supervisor("lead", workers="data", token_budget=40, **provider.options)
    data = ModelAgent("data", **provider.options)

    @data.tool
    def tick() -> str:
        return "tock"

    async with start_fleet(lead, data) as fleet:
        reply = await ask(fleet, "lead", "Go.")
    assert "budget of 25" in reply.reports[0].problem and "45 were used" in reply.reason


async def test_a_worker_that_fails_or_hangs_is_a_report(start_fleet, provider):
    provider.script = [to("broken"), to("hung"), to("finish", "Sorry.")]
    lead = Supervisor("lead", workers=["broken", "hung"], worker_timeout=0.7, **provider.options)
    broken, hung = worker("broken", lambda _: 1 / 0), worker("hung", lambda _: asyncio.Future())
    async with start_fleet(lead, broken, hung) as fleet:
        reply = await ask(fleet, "lead", "Go.")
    assert "ZeroDivisionError" in provider.requests[1].question
    assert reply.text == "Sorry." and "no answer in 0.7 s" in reply.reports[1].problem


async def test_an_approval_travels_up_through_nested_supervisors(start_fleet, provider):
    clerk, refunds = ModelAgent("clerk", **provider.options), []

    @clerk.tool(approval=True)
    def refund(order: int) -> str:
        refunds.append(order)
        return "refunded"

    head = Supervisor("head", workers="supervisor", approval="supervisor", **provider.options)
    middle = Supervisor("supervisor", workers="clerk", **provider.options)
    provider.script = [to("supervisor", "Hurry."), to("supervisor", "Refund 7."), to("clerk")]
    provider.script += [call("refund", order=7), "Paid.", to("finish"), to("finish", "All done.")]
    async with start_fleet(head, middle, clerk) as fleet:
        paused = await ask(fleet, "head", "I want my money back.")
        assert paused.pauses[0].value["arguments"] == {"task": "Hurry."}
        paused = await answer(fleet, "head", paused, Approval(False, "Be exact."))
        paused = await answer(fleet, "head", paused, True)
        assert (paused.pauses[0].value["agent"], refunds) == ("clerk", [])
        events = await listen(
            fleet, "head", thread=paused.thread, answers={paused.pauses[0].id: True}
        )
    reply = events[-1].reply
    assert "Be exact." in provider.requests[1].question
    assert (reply.text, refunds, reply.reports[1].text) == ("All done.", [7], "Paid.")
    assert [(call.agent, call.parent) for call in of(ToolCalled, events)] == [
        ("clerk", "supervisor")
    ]
    writers = {token.id: token.parent for token in of(TextWritten, events)}
    assert list(writers.values()) == ["supervisor", "head", ""]
    assert {agent: usage.requests for agent, usage in reply.usage.items()} == {
        "head": 3,
        "supervisor": 2,
        "clerk": 2,
    }
    assert not of(HandedOff, events)


async def test_a_new_request_during_a_pause_is_told_what_workers_had_done(start_fleet, provider):
    clerk = ModelAgent("clerk", tools=[refund, email], approval="email", **provider.options)
    provider.script = [to("clerk"), call("refund"), call("email"), *[to("finish", "It is.")] * 2]
    async with start_fleet(Supervisor("lead", workers="clerk", **provider.options), clerk) as fleet:
        assert (await ask(fleet, "lead", "Refund me.", thread="t")).status == "paused"
        for text in ("Is it done?", "Sure?"):
            assert (await ask(fleet, "lead", text, thread="t")).text == "It is."
            told = provider.requests[-1].question
            assert told.count('clerk called refund {}, which gave "paid"') == 1
            assert "called email" not in told
            assert "approval of email {}, which the user's next message withdrew" in told


async def test_cancelling_a_supervisor_cancels_its_workers_run(start_fleet, provider):
    clerk, seen = ModelAgent("clerk", **provider.options), []

    @clerk.tool
    async def wait() -> str:
        try:
            return await asyncio.Future()
        finally:
            seen.append("stopped")

    provider.script = [to("clerk"), call("wait")]
    async with start_fleet(Supervisor("lead", workers="clerk", **provider.options), clerk) as fleet:
        with pytest.raises(RunCancelled):
            async for event in converse(fleet, "lead", Ask("Go.", thread="t")):
                if isinstance(event, ToolCalled):
                    await Runs(fleet).cancel("t")
        await eventually(lambda: seen)
        await eventually(lambda: Runs(fleet).threads(role="clerk", status="cancelled"))


async def test_work_goes_neither_to_the_supervisor_nor_back_to_who_asked(start_fleet, provider):
    provider.script = [to("deputy", "Count."), to("data", "Count."), to("finish"), to("finish")]
    everyone = ["lead", "deputy", "data"]
    leaders = [Supervisor(role, workers=everyone, **provider.options) for role in everyone[:2]]
    alone = Supervisor("alone", workers="alone", **provider.options)
    async with start_fleet(*leaders, alone, worker("data")) as fleet:
        events = await listen(fleet, "lead", "Go.")
        assert "cannot give work to itself" in (await ask(fleet, "alone", "Go.")).reason
    offered = [request.schema["properties"]["next"]["enum"] for request in provider.requests[:2]]
    assert offered == [["deputy", "data", "finish"], ["data", "finish"]]
    first, second = of(HandedOff, events)
    assert [(text.agent, text.parent_call) for text in of(TextWritten, events)] == [
        ("data", second.id),
        ("deputy", first.id),
        ("lead", ""),
    ]


async def test_an_agent_that_asks_itself_runs_out_of_depth(start_fleet, provider):
    provider.script = lambda request: "No." if request.results else call("echo", task="Go.")
    async with start_fleet(ModelAgent("echo", tools="echo", **provider.options)) as fleet:
        await ask(fleet, "echo", "Go.")
    assert any("depth of delegation" in "".join(request.results) for request in provider.requests)


@pytest.mark.parametrize(
    "options", [{}, {"workers": []}, {"workers": "Finish"}, {"workers": "a", "approval": "b"}]
)
def test_a_wrong_list_of_workers_is_refused(options):
    with pytest.raises(ConfigError, match="worker"):
        Supervisor("lead", model="test", **options)
