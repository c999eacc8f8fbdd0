"""Standard output and error, through which no command can print a terminal escape by accident."""

import codecs
import contextlib
import io
import sys
import traceback
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any

import click

from covey.protocol.escaping import printable

if TYPE_CHECKING:
    from rich.console import Console


class _EscapingStream:
    def __init__(self, stream: IO[str]) -> None:
        # rich writes to this attribute if it is there, so its colours and live views still work.
        self.rich_proxied_file = stream

    def write(self, text: str) -> int:
        self.rich_proxied_file.write(printable(text) if isinstance(text, str) else text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.rich_proxied_file, name)


def guard() -> None:
    """Escape all that this process prints from now on: results, errors, logs and tracebacks."""
    for name in ("stdout", "stderr"):
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            # click would go round a stream that is set to ASCII, and write UTF-8 to its buffer.
            is_ascii = codecs.lookup(stream.encoding).name == "ascii"
            encoding = "utf-8" if is_ascii else stream.encoding
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
            setattr(sys, name, _EscapingStream(stream))
    sys.excepthook = traceback.print_exception  # Python's own hook adds colours.


def console(**options: Any) -> "Console":
    """A rich console that prints its own styles, and escapes the text within them."""
    from rich.console import Console
    from rich.segment import Segment

    class Escaping(Console):
        def render(self, *arguments: Any, **named: Any) -> Iterator[Segment]:
            for part in super().render(*arguments, **named):
                yield part if part.control else Segment(printable(part.text), part.style)

    return Escaping(**options)


def echo_dim(text: str, *, nl: bool = True) -> None:
    """An aside, on standard error."""
    stream = getattr(sys.stderr, "rich_proxied_file", sys.stderr)
    click.secho(printable(text), stream, nl=nl, dim=True, color=stream.isatty())


@contextlib.contextmanager
def data_output(file: str) -> Iterator[IO[str]]:
    """A file, or standard output for `-`. Data is written exactly, except to a terminal."""
    if file == "-" and sys.stdout.isatty():
        yield sys.stdout
    elif file == "-":
        yield codecs.getwriter("utf-8")(sys.stdout.buffer)  # type: ignore[misc]
        sys.stdout.buffer.flush()
    else:
        with click.open_file(file, "w", encoding="utf-8", atomic=True) as output:
            yield output
