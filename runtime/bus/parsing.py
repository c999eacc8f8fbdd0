"""Cuts the bytes that a NATS server sends into messages, as they arrive. No I/O."""

from collections.abc import Callable

_MESSAGES = (b"MSG ", b"HMSG ")


class MessageParser:
    """`on_message` gets the words of a message's first line, its headers and its body.

    Every other line goes to `on_line`. A long body is copied once, when all of it has come.
    """

    def __init__(
        self,
        on_message: Callable[[list[bytes], bytes, bytes], None],
        on_line: Callable[[bytes], None],
    ) -> None:
        self._on_message, self._on_line = on_message, on_line
        self._rest = b""  # The start of a line.
        # Of a message that has begun: its first line, what has come, and how much has not.
        self._words: list[bytes] = []
        self._pieces: list[memoryview] = []
        self._missing = 0

    def feed(self, data: bytes) -> None:
        at = 0
        if self._missing:
            at = self._missing
            self._pieces.append(memoryview(data)[:at])
            self._missing = max(at - len(data), 0)
            if self._missing:
                return
            self._finish()
        elif self._rest:
            data, self._rest = self._rest + data, b""
        size = len(data)
        while at < size:
            if not (body := data.find(b"\n", at) + 1):
                self._rest = data[at:]
                return
            line = data[at:body]
            if not line.startswith(_MESSAGES):
                self._on_line(line)
                at = body
                continue
            words = line.split()
            at = body + int(words.pop()) + 2
            if at > size:
                self._words, self._missing = words, at - size
                self._pieces = [memoryview(data)[body:]]
            elif words[0] == b"MSG":
                self._on_message(words, b"", data[body : at - 2])
            else:
                cut = body + int(words.pop())
                self._on_message(words, data[body:cut], data[cut : at - 2])

    def _finish(self) -> None:
        words, pieces, self._pieces = self._words, self._pieces, []
        wanted = 0 if words[0] == b"MSG" else int(words.pop())
        headers = b""
        while len(headers) < wanted:
            piece, short = pieces.pop(0), wanted - len(headers)
            headers += piece[:short]
            if len(piece) > short:
                pieces.insert(0, piece[short:])
        for _ in b"\r\n":  # The two may have come apart.
            if len(last := pieces.pop()) > 1:
                pieces.append(last[:-1])
        self._on_message(words, headers, b"".join(pieces))
