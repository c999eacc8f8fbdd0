"""Fitting a conversation into a budget of tokens. No I/O."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from pydantic_ai.messages import (
    BaseToolCallPart,
    BinaryContent,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    ToolReturnPart,
    UserPromptPart,
)

from covey.agents.llm.files import reference_of

T = TypeVar("T")

# Tokenisers give about four bytes a token on English, and three or fewer on code and figures.
_BYTES_PER_TOKEN = 3
_PART_TOKENS, _FILE_TOKENS = 4, 1500
_PDF_BYTES_PER_TOKEN = 50  # a rough guess, since most of a PDF is fonts and pictures
SHORTEST_CUT = 100  # tokens
_CUT = " [cut to fit]"


def tokens_in(text: str) -> int:
    """An estimate, on the high side for most text."""
    return len(text.encode(errors="replace")) // _BYTES_PER_TOKEN + _PART_TOKENS


def shortened(text: str, tokens: int) -> str:
    if tokens_in(text) <= tokens:
        return text
    room = max((tokens - _PART_TOKENS) * _BYTES_PER_TOKEN - len(_CUT), 0)
    return text.encode(errors="replace")[:room].decode(errors="ignore") + _CUT


def newest(items: Sequence[T], size: Callable[[T], int], budget: int) -> list[T]:
    """The longest run at the end of `items` that fits."""
    first = len(items)
    while first and (budget := budget - size(items[first - 1])) >= 0:
        first -= 1
    return list(items[first:])


def _content_size(content: object) -> int:
    if file := reference_of(content):
        if file.is_text:
            return file.size // _BYTES_PER_TOKEN + tokens_in(file.name)
        is_pdf = file.media_type == "application/pdf"
        return max(_FILE_TOKENS, is_pdf * file.size // _PDF_BYTES_PER_TOKEN)
    return _FILE_TOKENS if isinstance(content, BinaryContent) else tokens_in(str(content))


def _part_size(part: object) -> int:
    if isinstance(part, UserPromptPart) and not isinstance(part.content, str):
        return sum(map(_content_size, part.content))
    if isinstance(part, BaseToolCallPart):
        return tokens_in(part.tool_name + part.args_as_json_str())
    if isinstance(part, ToolReturnPart):
        return tokens_in(part.model_response_str()) + _FILE_TOKENS * len(part.files)
    return tokens_in(str(getattr(part, "content", "")))


def size_of(messages: Sequence[ModelMessage]) -> int:
    return sum(_part_size(part) for message in messages for part in message.parts)


def _groups(
    messages: Sequence[ModelMessage], starts: Callable[[ModelMessage], bool]
) -> list[list[ModelMessage]]:
    groups: list[list[ModelMessage]] = []
    for message in messages:
        if not groups or starts(message):
            groups.append([])
        groups[-1].append(message)
    return groups


def _opens_turn(message: ModelMessage) -> bool:
    def has(kind: type) -> bool:
        return any(isinstance(part, kind) for part in message.parts)

    return has(UserPromptPart) and not has(ToolReturnPart)


def fitted(messages: Sequence[ModelMessage], budget: int, aim: int) -> list[ModelMessage]:
    """Drop the oldest turns; then the last turn's oldest steps; then cut its last step's results.

    Turns and steps are dropped until `aim` is met, but results are cut only to meet `budget`. A
    step is a response with the results of its tool calls, so the two are never parted. The last
    question stays whole, even if it does not fit.
    """
    turns = _groups(messages, _opens_turn)
    if (kept := newest(turns, size_of, aim)) or not turns:
        return [message for turn in kept for message in turn]
    question, *steps = _groups(turns[-1], lambda message: isinstance(message, ModelResponse))
    budget, aim = budget - size_of(question), aim - size_of(question)
    if (kept := newest(steps, size_of, aim)) or not steps:
        return [*question, *(message for step in kept for message in step)]
    return [*question, *_cut(steps[-1], budget)]


def _cut(step: list[ModelMessage], budget: int) -> list[ModelMessage]:
    if size_of(step) <= budget:
        return step
    results = [p for message in step for p in message.parts if isinstance(p, ToolReturnPart)]
    budget -= size_of(step) - sum(map(_part_size, results))
    share = max(budget // max(len(results), 1), SHORTEST_CUT)

    def cut(part: Any) -> Any:
        if isinstance(part, ToolReturnPart) and _part_size(part) > share:
            return replace(part, content=shortened(part.model_response_str(), share))
        return part

    return [
        replace(message, parts=list(map(cut, message.parts)))
        if isinstance(message, ModelRequest)
        else message
        for message in step
    ]
