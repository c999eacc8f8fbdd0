"""A graph whose state is a list of chat messages, told as chat events."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Any

from covey.agents.chat.attachments import Attachment, load_attachment
from covey.agents.chat.protocol import (
    ChatEvent,
    Replied,
    Reply,
    TextWritten,
    ToolCalled,
    ToolReturned,
    Usage,
)
from covey.protocol import ConfigError
from covey.runtime import Fleet
from covey.workflows.messages import CHAT_ROLES, text_of

# The other fields of an `Ask` steer a model, which such a graph chooses for itself.
_UNDERSTOOD = frozenset(["text", "attachments", "thread", "chain", "token_budget", "cost_budget"])
_SPEAKERS = ("system", *CHAT_ROLES, *CHAT_ROLES.values())
_UNFINISHED = (
    "This call did not finish, and the user's next message withdrew it. If it was waiting for "
    "approval, it got none. Otherwise its outcome is unknown."
)


def is_question(given: Any) -> bool:
    """Whether a run's input is what `run_request` makes of an `Ask`."""
    ask = given.get("ask") if isinstance(given, dict) else None
    return isinstance(ask, dict) and "text" in ask


async def message_for(question: dict[str, Any], fleet: Fleet, thread: str) -> dict[str, Any]:
    ask = question["ask"]
    if refused := sorted(ask.keys() - _UNDERSTOOD):
        raise ConfigError(f"A hosted graph cannot be given `{refused[0]}`. Leave it out.")
    blocks = []
    for named in ask.get("attachments", ()):
        if not (file := await load_attachment(fleet, thread, named["id"], named["name"])):
            raise ConfigError(f"The thread has no attachment {named['name']!r}. Send it again.")
        blocks.append(_block(file))
    content = [{"type": "text", "text": ask["text"]}, *blocks] if blocks else ask["text"]
    return {"role": "user", "content": content}


def closing_results(stored: Sequence[Any], finished: Sequence[Any]) -> list[Any]:
    """A result for each tool call that LangChain's `stored` messages leave open.

    Providers refuse a conversation with an open call, so it would spoil the thread for good.
    `finished` has the results that an unfinished step got, and those are kept.
    """
    answered = set[str | None]()
    for message in reversed(stored):
        if not (id := getattr(message, "tool_call_id", None)):
            break
        answered.add(id)
    else:
        return []
    results = {getattr(each, "tool_call_id", None): each for each in finished}
    unfinished = {"role": "tool", "content": _UNFINISHED, "status": "error"}
    return [
        results.get(call["id"]) or {**unfinished, "tool_call_id": call["id"], "name": call["name"]}
        for call in getattr(message, "tool_calls", ())
        if call["id"] not in answered
    ]


def _block(file: Attachment) -> dict[str, Any]:
    """One of LangChain's standard content blocks."""
    if file.is_text:
        return {"type": "text", "text": f"{file.name}:\n{file.data.decode()}"}
    data = {"base64": b64encode(file.data).decode(), "mime_type": file.media_type}
    if file.media_type.startswith("image/"):
        return {"type": "image", **data}
    return {"type": "file", **data, "extras": {"filename": file.name}}


def _text(message: dict[str, Any]) -> str:
    return text_of(message.get("content") or "")


def _as_dict(message: Any, role: str) -> dict[str, Any]:
    """Without `add_messages`, it may be a pair, or text whose `role` is assumed."""
    if isinstance(message, list | tuple) and len(message) == 2:
        message = {"role": message[0], "content": message[1]}
    elif not isinstance(message, dict):
        message = {"role": role, "content": str(message)}
    role = str(message.get("role") or message.get("type"))
    return {**message, "role": CHAT_ROLES.get(role, role)}


def messages_in(update: Any, role: str) -> list[dict[str, Any]]:
    """The messages of an input or of a node's updates. Bare text is taken to be by `role`."""
    if isinstance(update, list):
        return [message for each in update for message in messages_in(each, role)]
    found = update.get("messages") or [] if isinstance(update, dict) else []
    is_one = not isinstance(found, list) or (len(found) == 2 and found[0] in _SPEAKERS)
    return [_as_dict(message, role) for message in ([found] if is_one else found)]


class Narrator:
    """Takes messages as JSON values, with a `role` and LangChain's other fields."""

    def __init__(self, agent: str, attempt: int = 1) -> None:
        self._agent = agent
        self._from: dict[str, Any] = {"agent": agent, "attempt": attempt}
        self._written: dict[str, str] = {}
        self._calls: set[str] = set()

    def heard(self, message: dict[str, Any]) -> list[ChatEvent]:
        """The events of a streamed message, or of a piece of one."""
        if message["role"] == "tool":
            call, name = message.get("tool_call_id", ""), message.get("name", "")
            failed = message.get("status") == "error"
            return [ToolReturned(call, name, message["content"], failed, **self._from)]
        if message["role"] != "assistant" or not (text := _text(message)):
            return []
        at = len(self._written.setdefault(id := message.get("id", ""), ""))
        self._written[id] += text
        return [TextWritten(id, at, text, **self._from)]

    def wrote(self, messages: Any) -> list[ChatEvent]:
        """The events of a node's update. Only there are a tool call's arguments whole."""
        last = messages[-1] if isinstance(messages, list) and messages else messages
        events: list[ChatEvent] = []
        for call in last.get("tool_calls") or () if isinstance(last, dict) else ():
            if "args" in call and (id := call.get("id") or "") not in self._calls:
                self._calls.add(id)
                events.append(ToolCalled(id, call["name"], call["args"], **self._from))
        return events

    def retold(self, update: Any, offset: int) -> list[ChatEvent]:
        """The events of a stored update, in a run that told none as it went."""
        events: list[ChatEvent] = []
        for index, message in enumerate(messages_in(update, "assistant")):
            if message["role"] == "user":  # A subgraph gives back the whole conversation.
                events.clear()
                continue
            whole = {"content": "", **message, "id": message.get("id") or f"{offset}-{index}"}
            self._written.clear()
            self._calls.clear()
            events += [*self.heard(whole), *self.wrote(whole)]
        return events

    def reply(self, state: dict[str, Any], thread: str) -> list[ChatEvent]:
        """The last events. The answer is what the assistant last said since the user spoke."""
        said: list[dict[str, Any]] = []
        for message in reversed(messages_in(state, "assistant")):
            if message["role"] == "user":
                break
            if message["role"] == "assistant":
                said.append(message)
        counts = [message["usage_metadata"] for message in said if "usage_metadata" in message]
        used = [Usage(1, count["input_tokens"], count["output_tokens"]) for count in counts]
        last = next(filter(_text, said), {})
        reply = Reply(
            text := _text(last),
            output=state.get("structured_response"),
            usage={self._agent: sum(used[1:], used[0])} if used else {},
            thread=thread,
        )
        # LangGraph does not stream a message that a node gave as a pair or a dict.
        unheard = text and text not in self._written.values()
        rest = [TextWritten(last.get("id", "reply"), 0, text, **self._from)] if unheard else []
        return [*rest, Replied(reply, **self._from)]
