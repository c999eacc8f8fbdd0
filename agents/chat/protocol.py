"""What is asked, what is answered, and what is streamed in between."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from covey.agents.chat.attachments import MAX_ATTACHMENTS, Attachment, check_size
from covey.agents.chat.blocks import Block
from covey.protocol import InvalidPayload, LimitExceeded
from covey.protocol.marks import well_formed
from covey.protocol.usage import Usage as Usage
from covey.protocol.usage import combined as combined
from covey.protocol.usage import total_cost
from covey.workflows import Interrupt

MAX_DELEGATION_DEPTH = 8

Count = Annotated[int, Meta(ge=1)]
Dollars = Annotated[float, Meta(gt=0)]


class Sampling(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The model settings that a caller may change for one question.

    The fields mean what they do in pydantic-ai's `ModelSettings`, and None keeps the role's value.
    Only the role can set headers and addresses.
    """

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
    """A question for a chat role.

    Attributes:
        text: What to answer. Without it, the thread resumes from a failure or from its pauses.
        thread: The conversation to continue. The agent remembers what was said on it.
        answers: The answer to each pause, by the pause's id.
        model: The model to use in place of the role's own.
        settings: Sampling settings for this question.
        output: The JSON Schema of an object to answer with.
        tools: Whether the model is offered its tools.
        token_budget: The tokens after which no further request is made.
        chain: The agents that delegated the question, outermost first.
        attachments: Images and documents that go with `text`.
        cost_budget: The US dollars after which no further request is made.

    Raises:
        InvalidPayload: There is nothing to answer, both `text` and `answers` are given, or the text
            holds a lone surrogate.
        LimitExceeded: `chain` has more than 8 agents, or `attachments` over 20 files or 10 MiB.
    """

    text: str = ""
    thread: str = ""
    answers: dict[str, Any] = {}
    model: str = ""
    settings: Sampling = Sampling()
    output: dict[str, Any] | None = None
    tools: bool = True
    token_budget: Count | None = None
    chain: tuple[str, ...] = ()
    attachments: list[Attachment] = []
    cost_budget: Dollars | None = None

    def __post_init__(self) -> None:
        if self.attachments and not self.text:
            raise InvalidPayload("Attachments go with a question. Give `text` too.")
        if (files := len(self.attachments)) > MAX_ATTACHMENTS:
            what, remedy = "The number of attachments", "Send the rest with another question."
            raise LimitExceeded(what, size=files, limit=MAX_ATTACHMENTS, remedy=remedy)
        check_size(sum(attachment.size for attachment in self.attachments))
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
    """The answer to a pause for approval. A plain true or false will do too.

    Attributes:
        approved: Whether the call may be made.
        note: Text for the model to read if the call is refused.
    """

    approved: bool
    note: str = ""


class Report(Struct, frozen=True, omit_defaults=True):
    """What one worker gave its supervisor.

    Attributes:
        worker: The worker's role.
        task: What it was asked.
        text: Its answer.
        blocks: The tables and charts that it showed.
        problem: Why it failed or stopped early, if it did.
    """

    worker: str
    task: str
    text: str = ""
    blocks: list[Block] = []
    problem: str = ""


class Reply(Struct, frozen=True, forbid_unknown_fields=True):
    """A chat role's answer.

    Attributes:
        text: The answer in words.
        blocks: The tables and charts that were shown.
        output: The structured answer, if `Ask.output` asked for one.
        status: A "stopped" reply reached a limit, and holds whatever was done by then.
        reason: Why it stopped.
        pauses: The questions that a "paused" reply waits on.
        reports: What each of a supervisor's workers gave it.
        usage: What the answer cost, by agent.
        thread: The thread on which the conversation can continue.
    """

    text: str = ""
    blocks: list[Block] = []
    output: Any = None
    status: Literal["done", "paused", "stopped"] = "done"
    reason: str = ""
    pauses: list[Interrupt] = []
    reports: list[Report] = []
    usage: dict[str, Usage] = {}
    thread: str = ""

    @property
    def cost(self) -> float | None:
        """What every agent's requests cost in US dollars, or None if a price is unknown."""
        return total_cost(self.usage.values())


class Turn(Struct, frozen=True, omit_defaults=True):
    """One exchange on a thread: the `text` that was asked, its `attachments`, and the `reply`."""

    text: str
    reply: Reply
    attachments: list[Attachment] = []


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
    """A model called the tool `name` with `arguments`. The call's result has the same `id`."""

    id: str
    name: str
    arguments: dict[str, Any]


class ToolReturned(_Event, frozen=True, tag="tool_result"):
    """The call `id` of the tool `name` gave `result`, which is the error's text if it `failed`.

    A call that was `refused` was never made, because it was not approved. It counts as failed too.
    """

    id: str
    name: str
    result: Any
    failed: bool
    refused: bool = False


class BlockShown(_Event, frozen=True, tag="block"):
    """An agent showed `block`, a table or a chart. A repeat of the event has the same `id`."""

    id: str
    block: Block


class HandedOff(_Event, frozen=True, tag="handoff"):
    """A supervisor gave `task` to the worker `to`, whose events have `id` as `parent_call`."""

    id: str
    to: str
    task: str


class ModelUsed(_Event, frozen=True, tag="usage"):
    """The request to `model` that wrote the message `id` cost `usage`."""

    id: str
    model: str
    usage: Usage


class Replied(_Event, frozen=True, tag="reply"):
    """The last event of an answer, which holds the whole `reply`."""

    reply: Reply


class Reported(_Event, frozen=True, tag="report"):
    """The hand-off `id` ended with `report`, which has a `problem` if the worker failed."""

    id: str
    report: Report


class Retrying(_Event, frozen=True, tag="retry"):
    """A request to `model` for the message `id` failed for `reason`.

    It is made again in `seconds` or, if `fallback` names a model, goes to that one.
    """

    id: str
    model: str
    reason: str
    seconds: float = 0.0
    fallback: str = ""


class Waiting(_Event, frozen=True, tag="wait"):
    """A rate limit of `model` holds up the message `id`, for `seconds` if that is known."""

    id: str
    model: str
    seconds: float | None = None


class Withdrawn(_Event, frozen=True, tag="withdrawn"):
    """New text took the place of the pauses `ids`, so what they asked about is not done."""

    ids: list[str]


ChatEvent = (
    TextWritten
    | ToolCalled
    | ToolReturned
    | BlockShown
    | HandedOff
    | Reported
    | ModelUsed
    | Retrying
    | Waiting
    | Withdrawn
    | Replied
)
"""Any event that `converse` yields. Events may repeat after a failover."""


class Asked(_Event, frozen=True, tag="question"):
    """The user asked `text`, with `attachments`, at the Unix `time`."""

    text: str
    attachments: list[Attachment]
    time: float


class PauseOpened(_Event, frozen=True, tag="pause"):
    """The pause `id` asked `value`, such as whether a tool may be called."""

    id: str
    value: Any


class AnswerGiven(_Event, frozen=True, tag="answer"):
    """The pause `id` was answered with `value`."""

    id: str
    value: Any


class CutShort(_Event, frozen=True, tag="failure"):
    """A run ended without a reply, with this `status` and, if it failed, for this `reason`."""

    status: Literal["failed", "cancelled"]
    reason: str


TranscriptEntry = ChatEvent | Asked | PauseOpened | AnswerGiven | CutShort
"""Anything that a transcript holds."""
