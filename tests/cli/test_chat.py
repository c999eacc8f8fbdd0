import asyncio
import json

import pytest
from click.testing import CliRunner

from covey.agents import Chart, ModelAgent, Reply, Series, Supervisor, Table
from covey.cli.main import main
from covey.runtime import Agent
from tests.agents.provider import Error, Provider, call
from tests.workflows.test_langgraph_approvals import support

artist = Agent("artist")


@artist.handler
async def ask(text: str) -> Reply:
    chart = Chart("bar", ["jazz", "rock"], [Series("records", [4, 2])], "[/sales]")
    return Reply("Drawn.\x1b[2J", [chart, Table(["[/name]", "n"], [["[bold]a", None]])])


@pytest.fixture
async def chat(start_fleet):
    async with Provider() as provider:
        clerk = ModelAgent("clerk", approval="refund", **provider.options)
        lead = Supervisor("lead", workers=["artist"], **provider.options)

        @clerk.tool
        def refund(order: int) -> str:
            return "refunded"

        async with start_fleet(clerk, lead, artist) as fleet:

            def run(*arguments, script=(), typed=""):
                provider.script = list(script)
                command = ["chat", *arguments, "--url", fleet.url, "--fleet", fleet.name]
                return asyncio.to_thread(CliRunner().invoke, main, command, typed)

            run.requests = provider.requests
            yield run


async def test_a_supervisors_work_is_shown_and_what_models_wrote_stays_text(chat):
    script = [{"next": "artist", "message": "Draw."}, {"next": "finish", "message": "Here."}]
    done = await chat("lead", "Chart it.", script=script)
    lines = [line.split() for line in done.stdout.splitlines()]
    assert lines[:2] == [["Here."], ["[/sales]"]] and ["[/name]", "n"] in lines
    assert ["jazz", "4", "█" * 40] in lines and ["rock", "2", "█" * 20] in lines
    assert done.stderr == "lead -> artist: Draw.\nartist: Drawn.\\x1b[2J\nTokens: lead 30\n"


async def test_an_answer_that_was_stopped_is_no_success(chat):
    stopped = await chat("lead", "Chart it.", script=[{"next": "artist", "message": "Draw."}] * 2)
    assert stopped.exit_code == 1 and "Stopped: artist was about to" in stopped.stdout


async def test_a_conversation_outlasts_an_error_and_asks_before_a_marked_tool(chat):
    script = ["Hello.", call("refund", order=1), Error(400), call("refund", order=2), "One of two."]
    done = await chat("clerk", script=script, typed="Hi\n\nRefund\nY\n/retry\ntoo old\n")
    assert (done.exit_code, done.stdout) == (0, "Hello.\nOne of two.\n")
    assert 'Let clerk use refund {"order":1}?' in done.stderr and "Error: scripted" in done.stderr
    assert chat.requests[-1].messages[0]["content"] == "Hi"
    allowed, refused = chat.requests[-1].results
    assert allowed == "refunded" and "too old" in refused


async def test_a_pause_that_nobody_answers_is_taken_up_later(chat):
    left = await chat("clerk", "Refund", "--thread", "t", script=[call("refund", order=1)])
    assert left.exit_code == 1 and "covey chat clerk --thread t" in left.stderr
    done = await chat("clerk", "--thread", "t", "--json", script=["Done."], typed="y\n")
    assert json.loads(done.stdout.splitlines()[-1])["reply"]["text"] == "Done."
    assert "Did you mean 'clerk'" in (await chat("clerc")).stderr


async def test_files_are_attached_and_the_transcript_names_them(chat, tmp_path):
    for name in ("a.txt", "b c.txt"):
        (tmp_path / name).write_text(f"inside {name}")
    typed = f"/attach {tmp_path}/absent\n/attach '{tmp_path}/b c.txt'\nRead.\nThanks.\n"
    options = ["--thread", "t", "--attach", str(tmp_path / "a.txt")]
    done = await chat("clerk", *options, script=["Read.", "Welcome."], typed=typed)
    assert "absent' cannot be read" in done.stderr
    assert all(chat.requests[-1].text.count(f"inside {name}") == 1 for name in ("a", "b c"))
    story = await chat("clerk", "--thread", "t", "--transcript")
    assert story.stdout == "> Read. [a.txt] [b c.txt]\nRead.\n> Thanks.\nWelcome.\n"


async def test_a_refused_answer_is_asked_for_again(start_fleet):
    async with start_fleet(support()) as fleet:
        command = ["chat", "g", "Refund 7", "--url", fleet.url, "--fleet", fleet.name]
        done = await asyncio.to_thread(CliRunner().invoke, main, command, "perhaps\nyes\n")
    assert done.exit_code == 0 and "does not fit" in done.stderr and "Done." in done.stdout
