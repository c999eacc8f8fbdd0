"""The text of users and models reaches a terminal as text."""

import contextlib
import json
import logging
import os
import pty
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.protocol.escaping import printable, printable_json
from covey.runtime import Agent
from covey.runtime.observability.logs import print_line
from tests.cli.test_fleet import COVEY

HOSTILE = "\x1b]0;title\x07\x9b2J\rover\u202e"
SHOWN = r"\x1b]0;title\x07\x9b2J\rover\u202e"

parrot = Agent("parrot")


@parrot.handler
async def echo(text: str) -> str:
    return text


@parrot.handler
async def fail(text: str) -> None:
    raise ValueError(text)


def on_terminal(*command, **environment):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | environment
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        output = b""
        with contextlib.suppress(OSError):  # This is how Linux says that the other end has closed.
            while data := os.read(ours, 65536):
                output += data
    os.close(ours)
    return output.decode().replace("\r\n", "\n")


def is_safe(output):
    return not any(part in output for part in ("\x1b]", "\x07", "\x9b", "\r", "\u202e"))


@settings(derandomize=True)
@given(st.text())
def test_escaping_leaves_no_control_and_keeps_the_value_of_json(text):
    safe = printable(text)
    assert printable(safe) == safe
    controls = {chr(code) for code in (*range(32), *range(127, 160))} - {"\n", "\t"}
    assert controls.isdisjoint(safe.replace("\r\n", ""))
    as_json = printable_json(json.dumps(text, ensure_ascii=False))
    assert json.loads(as_json) == text and printable(as_json) == as_json


def test_ordinary_text_is_left_alone():
    text = "Zoë\t新 👩\u200d💻 1\u00a0000 می\u200cروم\r\n"
    assert printable(text) == text


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_a_command_cannot_print_an_escape_however_it_prints(encoding):
    program = f"""
import click, logging, warnings
from covey.cli import common, main, terminal

@main.main.command()
def careless():
    text = {HOSTILE!r}
    print(text), click.echo(text), click.echo(text, err=True), logging.warning(text)
    warnings.warn(text), terminal.echo_dim(text), common.print_table(["HEAD"], [[text]])
    terminal.console().print(text, markup=False)
    raise ValueError(text)

main.main(["careless"])
"""
    output = on_terminal(sys.executable, "-c", program, PYTHONIOENCODING=encoding)
    assert is_safe(output) and output.count(SHOWN) == 8
    assert "\x1b[1mHEAD" in output and "\x1b[2m" in output  # covey's own styles still work.


def test_results_and_errors_of_a_call_are_escaped(start_fleet):
    with start_fleet(parrot) as fleet:
        command = [COVEY, "call", "--url", fleet.url, "--fleet", fleet.name, "parrot"]
        result, error = (on_terminal(*command, m, json.dumps(HOSTILE)) for m in ("echo", "fail"))
    assert is_safe(result) and json.loads(result) == HOSTILE
    assert is_safe(error) and f"ValueError: {SHOWN}" in error


def test_data_that_is_piped_stays_exact():
    program = f"""
from covey.cli import terminal
terminal.guard()
with terminal.data_output("-") as output:
    output.write({HOSTILE!r})
"""
    assert subprocess.check_output([sys.executable, "-c", program]).decode() == HOSTILE
    assert on_terminal(sys.executable, "-c", program) == SHOWN


@pytest.mark.parametrize("format", ["text", "json"])
def test_a_launchers_lines_are_escaped(format, monkeypatch, capsys):
    monkeypatch.setenv("COVEY_LOG_FORMAT", format)
    record = json.dumps({"time": HOSTILE}, ensure_ascii=False)
    for line in (HOSTILE, f'{{"time": "{HOSTILE}"}}', record):
        print_line("w-0", line)
    output = capsys.readouterr().err
    assert is_safe(output) and output.count("title") == 3


def test_a_json_record_that_was_cut_for_its_length_is_still_json(monkeypatch, capsys):
    monkeypatch.setenv("COVEY_LOG_FORMAT", "json")
    print_line("w-0", cut := '{"time": "noon", "message": "a long')
    assert json.loads(capsys.readouterr().err)["message"] == cut


def test_coveys_log_records_are_escaped_in_a_users_program(caplog):
    logging.getLogger("covey").error("%s failed", HOSTILE, exc_info=ValueError(HOSTILE))
    assert is_safe(caplog.text) and caplog.text.count(SHOWN) == 2
