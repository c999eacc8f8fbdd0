"""Scripts, notebooks, and the mistakes that new users make in them."""

import json

import pytest

from covey.consensus import confirm, decide, list_decisions, standings, voter
from covey.protocol import ConfigError, InvalidPayload, RemoteError, decode
from covey.runtime import Agent, connect, launch
from covey.workflows import START, Runs, StateGraph, interrupt

novice = Agent("novice")


@novice.handler
def parse(text: str):
    return json.loads(text)


@novice.handler
async def forgetful(ctx):
    return ctx.fleet.call("novice", "parse", "1")


def test_a_notebook_opens_a_fleet_in_one_cell_and_closes_it_in_another(start_fleet):
    fleet = start_fleet(novice).open()
    assert fleet.call("novice", "parse", "[1]") == [1]
    fleet.emit("deployed")
    assert any(event.kind == "deployed" for event in fleet.events(follow=True))
    fleet.close()
    fleet.close()
    with pytest.raises(ConfigError, match="closed"):
        fleet.call("novice", "parse", "1")


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_mistakes_in_calls_are_named(start_fleet):
    with start_fleet(novice) as fleet:
        with pytest.raises(RemoteError, match="JSONDecodeError") as caught:
            fleet.call("novice", "parse", "{")
        trace = caught.value.traceback
        assert __file__ in trace and "executor.py" not in trace
        with pytest.raises(RemoteError, match="`await` missing"):
            fleet.call("novice", "forgetful")
        with pytest.raises(ConfigError, match="payloads are one str"):
            fleet.submit_many("novice", "parse", "123")
        with pytest.raises(ConfigError, match="payloads are one dict"):
            list(fleet.map("novice", "parse", {"text": "1"}))
        assert not list(fleet.tasks.list())


async def test_a_fleet_that_is_not_opened_says_how_to_open_it(tmp_path):
    with pytest.raises(AttributeError, match="Open the fleet first"):
        connect().call("novice", "parse")
    with pytest.raises(TypeError, match="Open the fleet first"):
        await connect()
    with pytest.raises(ConfigError, match="Save it in a module"):
        launch(novice).open()
    with pytest.raises(ConfigError, match=r'is code.*run = "readers:AGENT"'):
        launch("readers.py").open()
    with pytest.raises(ConfigError, match="`launch` starts a fleet file"):
        connect(tmp_path / "fleet.toml").open()


def test_text_that_is_not_json_is_called_that():
    with pytest.raises(InvalidPayload, match="not a valid JSON value"):
        decode(b"hello")


def test_votes_need_no_event_loop(start_fleet):
    judge = Agent("judge")
    voter(judge)(lambda question: "yes")
    with start_fleet(judge, replicas=3) as fleet:
        decision = decide(fleet, "judge", "Is it so?", ["yes", "no"])
        assert confirm(fleet, decision.id, "yes").answer == "yes"
        assert [listed.id for listed in list_decisions(fleet)] == [decision.id]
        assert len(standings(fleet)) == 3


def test_runs_need_no_event_loop(start_fleet):
    builder = StateGraph(dict).add_node("ask", lambda state: {"sure": interrupt("Sure?")})
    with start_fleet(builder.add_edge(START, "ask").compile().as_agent("asker")) as fleet:
        runs = Runs(fleet)
        assert runs.wait(runs.start("asker", {}, thread_id="t")).status == "paused"
        assert runs.wait(runs.resume("t", True)).values == {"sure": True}
        assert next(runs.history("t")) == runs.state("t")
        assert [event.kind for event in runs.events("t")].count("end") == 2
