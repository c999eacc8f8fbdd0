"""`covey chat`."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import click

from covey.agents import chat as protocol
from covey.agents.chat import Approval, Ask, Attachment, Block, Chart, Reply, TranscriptEntry
from covey.agents.chat.emitter import is_approval
from covey.cli.common import fleet_option, print_json, print_table, url_option
from covey.cli.terminal import echo_dim
from covey.protocol import CoveyError, InvalidPayload, decode, encode
from covey.runtime import BlockingFleet, connect
from covey.workflows import Interrupt, Runs, UnknownThread

_RETRY, _ATTACH = "/retry", "/attach"
_BAR_WIDTH = 40
_LONGEST_NOTE = 200


@click.command()
@click.argument("role")
@click.argument("text", required=False)
@click.option("--thread", help="Go on with an earlier conversation, and answer its pauses.")
@click.option("--model", default="", help="Another model, in place of the role's own.")
@click.option(
    "--attach",
    "paths",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False),
    help="An image or a document for the first question. Repeat it for more.",
)
@click.option("--transcript", is_flag=True, help="Print all that happened on --thread, and exit.")
@click.option("--json", "as_json", is_flag=True, help="Print each event as a line of JSON.")
@url_option
@fleet_option
def chat(
    role: str,
    text: str | None,
    thread: str | None,
    model: str,
    paths: tuple[str, ...],
    transcript: bool,
    as_json: bool,
    url: str | None,
    fleet: str | None,
) -> None:
    """Talk to a supervisor, a model agent, or any role with an `ask` handler.

    With TEXT, ask that and exit, with status 1 if a limit stopped the answer. Ctrl-C cancels an
    answer, and Ctrl-D leaves.
    """
    if transcript and (not thread or text is not None):
        raise click.UsageError("--transcript needs --thread, and asks nothing. Give no TEXT.")
    files = list(map(_attachment, paths))
    with connect(url, fleet=fleet) as client:
        if transcript and thread:
            _Terminal(client, role, thread, as_json).print_transcript()
            return
        client.fleet.view.workers(role, "ask")  # This refuses a wrong name before the prompt.
        terminal = _Terminal(client, role, thread or f"chat-{os.urandom(4).hex()}", as_json)
        with contextlib.suppress(EOFError):
            terminal.settle(Reply(pauses=terminal.open_pauses()))
            if text is not None:
                reply = terminal.talk(Ask(text, terminal.thread, model=model, attachments=files))
                sys.exit(int(reply.status != "done"))
            echo_dim(
                f"Thread {terminal.thread}. {_RETRY} resumes a failed answer, "
                f"{_ATTACH} FILE adds a file to the next question, and Ctrl-D leaves."
            )
            for line in _lines():
                try:
                    command, _, path = line.partition(" ")
                    if command == _ATTACH:
                        files.append(_attachment(path.strip().strip("'\"")))
                    elif line == _RETRY:
                        terminal.talk(Ask(thread=terminal.thread))
                    else:
                        sent, files = files, []
                        terminal.talk(Ask(line, terminal.thread, model=model, attachments=sent))
                except CoveyError as error:
                    click.echo(f"Error: {error}", err=True)
                except KeyboardInterrupt:
                    echo_dim("Cancelled.")


def _attachment(path: str) -> Attachment:
    try:
        return Attachment.read(path)
    except OSError as error:
        raise InvalidPayload(f"{path!r} cannot be read: {error.strerror}. Name a file.") from None


def _read(prompt: str) -> str:
    click.echo(prompt, nl=False, err=True)
    return input().strip()


def _lines() -> Iterator[str]:
    while True:
        if line := _read("> " if sys.stdin.isatty() else ""):
            yield line


def _brief(value: Any) -> str:
    text = encode(value).decode()
    return text if len(text) <= _LONGEST_NOTE else f"{text[:_LONGEST_NOTE]}…"


class _Terminal:
    """The role's own words and blocks go to standard output, and the rest to standard error."""

    def __init__(self, client: BlockingFleet, role: str, thread: str, as_json: bool) -> None:
        self._client, self._role, self.thread, self._as_json = client, role, thread, as_json
        self._runs = Runs(client.fleet)
        self._writing: protocol.TextWritten | None = None

    def open_pauses(self) -> list[Interrupt]:
        try:
            return self._client.run(self._runs.summary(self.thread)).interrupts
        except UnknownThread:
            return []

    def print_transcript(self) -> None:
        for entry in self._client.run(protocol.transcript(self._client.fleet, self.thread)):
            (print_json if self._as_json else self._show)(entry)
        self._end_line()

    def talk(self, ask: Ask) -> Reply:
        return self.settle(self._follow(ask))

    def settle(self, reply: Reply) -> Reply:
        while reply.pauses:
            try:
                answers = {pause.id: _answer(pause.value) for pause in reply.pauses}
            except EOFError:
                again = f"covey chat {self._role} --thread {self.thread}"
                raise click.ClickException(f"The run waits for an answer. Run: {again}") from None
            try:
                reply = self._follow(Ask(thread=self.thread, answers=answers))
            except CoveyError as error:
                still_open = self.open_pauses()
                if answers.keys().isdisjoint(pause.id for pause in still_open):
                    raise
                click.echo(f"Error: {error}", err=True)
                reply = Reply(pauses=still_open)
        return reply

    def _follow(self, ask: Ask) -> Reply:
        try:
            for event in self._client.iterate(
                protocol.converse(self._client.fleet, self._role, ask)
            ):
                (print_json if self._as_json else self._show)(event)
        except KeyboardInterrupt:
            with contextlib.suppress(UnknownThread):
                self._client.run(self._runs.cancel(self.thread))
            raise
        finally:
            self._end_line()
        assert isinstance(event, protocol.Replied)
        return event.reply

    def _end_line(self) -> None:
        if self._writing:
            click.echo(err=bool(self._writing.parent))
        self._writing = None

    def _show(self, event: TranscriptEntry) -> None:
        if isinstance(event, protocol.TextWritten):
            if not (self._writing and self._writing.id == event.id and event.at):
                self._end_line()
                if event.parent:
                    echo_dim(f"{event.agent}: ", nl=False)
            self._writing = event
            (echo_dim if event.parent else click.echo)(event.text, nl=False)
            return
        self._end_line()
        match event:
            case protocol.HandedOff():
                echo_dim(f"{event.agent} -> {event.to}: {event.task}")
            case protocol.ToolCalled():
                echo_dim(f"{event.agent} calls {event.name} {_brief(event.arguments)}")
            case protocol.ToolReturned(failed=True):
                echo_dim(f"{event.name} failed: {_brief(event.result)}")
            case protocol.Reported(report=report) if report.problem:
                echo_dim(f"{report.worker} did not finish: {report.problem}")
            case protocol.Retrying():
                then = f"Trying {event.fallback or f'again in {event.seconds:.1f} s'}."
                echo_dim(f"{event.model} failed: {event.reason[:_LONGEST_NOTE]} {then}")
            case protocol.Waiting():
                echo_dim(f"Waiting for the rate limit of {event.model}.")
            case protocol.Withdrawn():
                echo_dim("The open question was withdrawn.")
            case protocol.Asked():
                click.echo(" ".join([">", event.text, *(f"[{a.name}]" for a in event.attachments)]))
            case protocol.PauseOpened():
                echo_dim(f"Asked: {_brief(event.value)}")
            case protocol.AnswerGiven():
                echo_dim(f"Answered: {_brief(event.value)}")
            case protocol.CutShort():
                echo_dim(f"{event.status.capitalize()}. {event.reason}".strip())
            case protocol.Replied(reply=reply):
                for block in reply.blocks:
                    _draw(block)
                if reply.status == "stopped":
                    click.echo(f"Stopped: {reply.reason}\n{reply.text}".strip())
                if used := [f"{agent} {usage.tokens:,}" for agent, usage in reply.usage.items()]:
                    cost = "" if reply.cost is None else f". Cost: ${reply.cost:.4f}"
                    echo_dim(f"Tokens: {', '.join(used)}{cost}")


def _answer(question: Any) -> Any:
    if is_approval(question):
        call = f"{question['tool']} {encode(question['arguments']).decode()}"
        said = _read(f"Let {question['agent']} use {call}? [y, or say why not] ")
        return said.lower() in ("y", "yes") or Approval(False, said)
    said = _read(f"{encode(question).decode()}\nAnswer: ")
    try:
        return decode(said.encode())
    except InvalidPayload:
        return said


def _draw(block: Block) -> None:
    """Every kind of chart is drawn as bars."""
    if not isinstance(block, Chart):
        rows = [["" if cell is None else cell for cell in row] for row in block.rows]
        return print_table(block.columns, rows, block.title)
    largest = max(abs(value) for series in block.series for value in series.values) or 1
    for series in block.series:
        bars = [
            (label, f"{value:,.10g}", "█" * round(abs(value) / largest * _BAR_WIDTH))
            for label, value in zip(block.labels, series.values, strict=True)
        ]
        print_table(["", series.name, ""], bars, block.title)
    return None
