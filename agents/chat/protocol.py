"""What is asked, what is answered, and what is streamed in between."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from covey.agents.chat.blocks import Block
from covey.protocol import InvalidPayload, LimitExceeded
from covey.protocol.marks import well_formed
from covey.workflows import Interrupt

MAX_DELEGATION_DEPTH = 8

Count = Annotated[int, Meta(ge=1)]


class Sampling(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The settings that a caller may change. Headers and addresses are the role's alone."""

    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Count | None = None
    max_tokens: Count | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop_sequences: list[str] | None = None
    thinking: bool | str | None = None


class Ask(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """With a `thread`, the agent remembers what was said on it before.

    With no `text`, the thread goes on from a failure, or from the pauses that `answers` names.
    """

    text: str = ""
    thread: str = ""
    answers: dict[str, Any] = {}
    model: str = ""
    settings: Sampling = Sampling()
    output: dict[str, Any] | None = None  # the JSON Schema of an object to answer with
    tools: bool = True  # whether the model is offered its tools
    token_budget: Count | None = None
    chain: tuple[str, ...] = ()  # the agents that passed it down, the first of them first

    def __post_init__(self) -> None:
        if well_formed(self.text) != self.text:
            raise InvalidPayload("`text` holds a lone surrogate, which no model reads. Remove it.")
        if self.text and self.answers:
            raise InvalidPayload("Give `text` or `answers`, not both.")
        if not (self.text.strip() or (self.thread and not self.text)):
            raise InvalidPayload("There is nothing to answer. Give `text`, or a thread to resume.")
        if len(self.chain) > MAX_DELEGATION_DEPTH:
            raise LimitExceeded(
                f"The depth of delegation ({' > '.join(self.chain)})",
                size=len(self.chain),
                limit=MAX_DELEGATION_DEPTH,
                remedy="Look for agents that hand work to each other.",
            )


class Approval(Struct, frozen=True, forbid_unknown_fields=True):
    """The answer to a pause for approval; true or false will do too. The model reads the note."""

    approved: bool
    note: str = ""


class Usage(Struct, frozen=True):
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
        )


def combined(first: Mapping[str, Usage], second: Mapping[str, Usage]) -> dict[str, Usage]:
    return {**first, **{agent: first.get(agent, Usage()) + more for agent, more in second.items()}}


class Report(Struct, frozen=True, omit_defaults=True):
    """What one worker gave its supervisor. `problem` says why it failed, or stopped early."""

    worker: str
    task: str
    text: str = ""
    blocks: list[Block] = []
    problem: str = ""


class Reply(Struct, frozen=True, forbid_unknown_fields=True):
    """One that is "stopped" met a limit: it has the `reason`, and whatever was done by then."""

    text: str = ""
    blocks: list[Block] = []
    output: Any = None
    status: Literal["done", "paused", "stopped"] = "done"
    reason: str = ""
    pauses: list[Interrupt] = []
    reports: list[Report] = []
    usage: dict[str, Usage] = {}  # by agent
    thread: str = ""


class Turn(Struct, frozen=True):
    text: str
    reply: Reply


class _Event(Struct, frozen=True, kw_only=True):
    """Events may repeat after a failover.

    `parent` is the agent that gave this one its work, and `parent_call` is the id of the tool call
    or hand-off by which it did.
    """

    agent: str
    parent: str = ""
    parent_call: str = ""
    attempt: int = 1


class TextWritten(_Event, frozen=True, tag="token"):
    """Message `id` now reads as its first `at` characters, then `text`. A retry starts from 0."""

    id: str
    at: int
    text: str


class ToolCalled(_Event, frozen=True, tag="tool_call"):
    id: str
    name: str
    arguments: dict[str, Any]


class ToolReturned(_Event, frozen=True, tag="tool_result"):
    id: str
    name: str
    result: Any
    failed: bool


class BlockShown(_Event, frozen=True, tag="block"):
    id: str
    block: Block


class HandedOff(_Event, frozen=True, tag="handoff"):
    id: str
    to: str
    task: str


class ModelUsed(_Event, frozen=True, tag="usage"):
    id: str
    model: str
    usage: Usage


class Replied(_Event, frozen=True, tag="reply"):
    reply: Reply


ChatEvent = TextWritten | ToolCalled | ToolReturned | BlockShown | HandedOff | ModelUsed | Replied
