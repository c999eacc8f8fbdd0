"""The events of a message that a model is writing."""

from collections.abc import Callable

from covey.agents.chat.emitter import EventEmitter
from covey.agents.chat.protocol import Retrying, TextWritten, Waiting


class MessageWriter:
    """Emits the text, retries and waits of one request after another."""

    def __init__(self, emitter: EventEmitter, *, goes_on: bool) -> None:
        self._emitter, self.goes_on = emitter, goes_on
        self.reads_output = False
        self._extract: Callable[[str], str] | None = None
        self.begin("")

    def begin(self, id: str) -> None:
        self.id, self._shown, self._attempts = id, "", 0

    def show_output(self, extract: Callable[[str], str]) -> None:
        """Stream what `extract` finds in the part of a structured answer that has come."""
        self._extract, self.reads_output = extract, True

    def attempt(self) -> Callable[[str], None]:
        self._attempts += 1
        received, written = "", 0

        def on_text(text: str) -> None:
            nonlocal received, written
            if self._extract:
                received += text
                if found := self._extract(received):
                    self.show(found)
            else:
                self._emit(written, text)
                written += len(text)

        return on_text

    def show(self, text: str) -> None:
        """Make the message read `text`."""
        if text != self._shown:
            at = len(self._shown) if text.startswith(self._shown) else 0
            self._emit(at, text[at:])
            self._shown = text

    def _emit(self, at: int, text: str) -> None:
        self._emitter.emit(TextWritten, self.id, at, text, retries=max(self._attempts - 1, 0))

    def waiting(self, model: str, seconds: float | None) -> None:
        self._emitter.emit(Waiting, self.id, model, seconds)

    def retrying(self, model: str, reason: str, seconds: float, fallback: str) -> None:
        self._emitter.emit(Retrying, self.id, model, reason, seconds, fallback)
