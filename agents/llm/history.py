"""A thread's messages as the model reads them: cut rarely, and read and written only once each."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_ai.messages import (
    BaseToolReturnPart,
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    TextPart,
    ThinkingPart,
    ToolReturnPart,
)

from covey.agents.llm.files import Files, references_in
from covey.agents.llm.fitting import fitted, size_of
from covey.protocol import encode

# A prompt that outgrows the context is cut to this share of it. It then only grows for many
# requests, so providers' prompt caches stay warm.
_CUT_TO = 0.5

# Each is a message as JSON text, which a checkpoint copies without parsing. 0.1.0 stored objects.
Stored = list[Any]
# No provider is sent these, and they would be most of a short message's text.
_UNSENT: dict[str, Any] = {
    **dict.fromkeys(("usage", "run_id", "conversation_id", "duration"), True),
    **dict.fromkeys(("timestamp", "request_timestamp"), True),
    "parts": {"__all__": {"timestamp"}},
}


@dataclass(slots=True)
class _Item:
    message: ModelMessage
    tokens: int
    has_files: bool
    text: str = ""  # as stored

    @classmethod
    def of(cls, message: ModelMessage, text: str = "") -> "_Item":
        return cls(message, size_of([message]), bool(references_in(message)), text)


class PromptHistory:
    """What was last sent, and what the question in hand has added since.

    pydantic-ai's tool loop sees only the question's own messages, so its work does not grow with
    the thread. `prompt` puts the earlier ones in front.
    """

    def __init__(self, stored: Stored) -> None:
        texts = [item if isinstance(item, str) else encode(item).decode() for item in stored]
        messages = ModelMessagesTypeAdapter.validate_json(f"[{','.join(texts)}]")
        known = {id(message): text for message, text in zip(messages, texts, strict=True)}
        self._items = [_Item.of(m, known.get(id(m), "")) for m in _paired(messages)]
        self._tokens = sum(item.tokens for item in self._items)
        self._taken = 0  # how many of the question's messages are among the items
        self.stored = stored

    def add(self, own: Sequence[ModelMessage], budget: int, *, binds_thinking: bool) -> None:
        """Take in the question's `own` messages so far. A replayed run cuts at the same points."""
        added = list(map(_Item.of, own[self._taken :]))
        self._items += added
        self._tokens += sum(item.tokens for item in added)
        self._taken = len(own)
        if self._tokens > budget:
            self._cut(budget, binds_thinking)

    def _cut(self, budget: int, binds_thinking: bool) -> None:
        known = {id(item.message): item for item in self._items}
        kept = fitted([item.message for item in self._items], budget, int(budget * _CUT_TO))
        if binds_thinking and any(map(_differs, kept, self._items)):
            # The provider refuses a thinking block once anything before it has changed.
            kept = list(map(_without_thinking, kept))
        self._items = [known.get(id(message)) or _Item.of(message) for message in kept]
        self._tokens = sum(item.tokens for item in self._items)

    async def prompt(self, files: Files) -> list[ModelMessage]:
        return [await files.fill(i.message) if i.has_files else i.message for i in self._items]

    def close(self, own: Sequence[ModelMessage], stopped: str) -> list[ModelMessage]:
        """The question's messages, with no call left open and a word on why it `stopped`."""
        taken = self._taken
        closed = [*own[:taken], *_paired(own[taken:])]
        if stopped and closed and isinstance(closed[-1], ModelRequest):
            closed.append(ModelResponse([TextPart(f"[Stopped before an answer. {stopped}]")]))
        return closed

    def save(self) -> Stored:
        """End the question, and give what the thread is to store."""
        for item in self._items:
            if not item.text:
                if isinstance(item.message, ModelRequest):
                    item.message = dataclasses.replace(item.message, instructions=None)
                item.text = _text_of(item.message)
        self._taken, self.stored = 0, [item.text for item in self._items]
        return self.stored


def _text_of(message: ModelMessage) -> str:
    # A tool's result must be stored even if it is None.
    has_results = any(isinstance(part, BaseToolReturnPart) for part in message.parts)
    data = ModelMessagesTypeAdapter.dump_json(
        [message], exclude={0: _UNSENT}, exclude_none=not has_results
    )
    return data[1:-1].decode()


def _differs(message: ModelMessage, item: _Item) -> bool:
    return message is not item.message


def _without_thinking(message: ModelMessage) -> ModelMessage:
    if isinstance(message, ModelResponse) and message.thinking is not None:
        parts = [part for part in message.parts if not isinstance(part, ThinkingPart)]
        return dataclasses.replace(message, parts=parts)
    return message


def _paired(messages: Sequence[ModelMessage]) -> list[ModelMessage]:
    """Providers refuse a tool call that has no result, which a stopped answer can leave."""
    paired: list[ModelMessage] = []
    for at, message in enumerate(messages):
        if message.parts or isinstance(message, ModelResponse):
            paired.append(message)
        if isinstance(message, ModelResponse) and message.tool_calls:
            following = [part for later in messages[at + 1 : at + 2] for part in later.parts]
            answered = {getattr(part, "tool_call_id", None) for part in following}
            if missing := [
                ToolReturnPart(call.tool_name, "The answer was stopped here.", call.tool_call_id)
                for call in message.tool_calls
                if call.tool_call_id not in answered
            ]:
                paired.append(ModelRequest(missing))
    return paired
