"""Chat messages as state: a list that is merged by id."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

from covey.protocol.escaping import printable
from covey.workflows.errors import InvalidUpdateError

REMOVE_ALL_MESSAGES = "__remove_all__"
"""As the id of a `RemoveMessage`, it removes every earlier message."""

# LangChain's types of message, and the roles that chat interfaces call them.
CHAT_ROLES = {"human": "user", "ai": "assistant"}
_TYPES = {role: kind for kind, role in CHAT_ROLES.items()}


def text_of(content: Any) -> str:
    """The text of a message's content, which may be a list of blocks."""
    if isinstance(content, str):
        return content
    blocks = [{"type": "text", "text": b} if isinstance(b, str) else b for b in content]
    return "".join(block["text"] for block in blocks if block.get("type") == "text")


class Message(dict[str, Any]):
    """A dict with `role`, `content` and `id`, as chat APIs take. Keys read as attributes too."""

    __slots__ = ()

    def __getattr__(self, key: str) -> Any:
        if key in self:
            return self[key]
        if key == "type":
            return _TYPES.get(self["role"], self["role"])
        if key == "text":
            return text_of(self.get("content") or "")
        if key in ("tool_calls", "invalid_tool_calls"):
            return []
        if key in ("additional_kwargs", "response_metadata"):
            return self.setdefault(key, {})  # It may be about to be filled.
        if key in ("id", "name", "usage_metadata", "artifact"):
            return None
        raise AttributeError(f"This message has no {key!r}.")

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value

    def pretty_print(self) -> None:
        """Print the message's type, content and tool calls, with control characters escaped."""
        calls = [f"{call.get('name')}({call.get('args')})" for call in self.tool_calls]
        lines = f" {self.type} ".center(80, "="), str(self.get("content", "")), *calls
        print(printable("\n".join(lines)))

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_after_validator_function(cls, core_schema.dict_schema())


class RemoveMessage(Message):
    """Deletes the message with this id, or all before it if given REMOVE_ALL_MESSAGES."""

    __slots__ = ()

    def __init__(self, id: str) -> None:
        super().__init__(role="remove", id=id)


def to_message(given: Any) -> Message:
    """From text, a (role, text) pair, a dict, or a pydantic message such as LangChain's."""
    match given:
        case Message() if "role" in given and given.get("id") is not None:
            return given
        case str():
            message = Message(role="user", content=given)
        case (str(role), content):
            message = Message(role=role, content=content)
        case Mapping() if "role" in given or "type" in given:
            message = Message(given)
        case _ if hasattr(given, "model_dump"):
            dumped = given.model_dump(mode="json").items()
            return to_message({key: value for key, value in dumped if value or key == "content"})
        case _:
            raise InvalidUpdateError(
                f"{given!r:.80} is not a message. Use text, a (role, text) pair, "
                'or a dict with "role" and "content".'
            )
    role = message.get("role") or message.pop("type")
    message["role"] = CHAT_ROLES.get(role, role)
    if message.get("id") is None:
        message["id"] = os.urandom(16).hex()
    return message


def to_messages(given: Any) -> list[Message]:
    return [to_message(item) for item in (given if isinstance(given, list) else [given])]


def add_messages(left: Any, right: Any) -> list[Message]:
    """A reducer that appends new messages, replaces those with known ids, and applies removals.

    Args:
        left: The current messages.
        right: A message or a list of them, each as text, a (role, text) pair, a dict or a model.

    Raises:
        InvalidUpdateError: An item is not a message, or a removal names an unknown id.
    """
    merged: dict[str, Message | None] = {message["id"]: message for message in to_messages(left)}
    for message in to_messages(right):
        if message["role"] != "remove":
            merged[message["id"]] = message
        elif message["id"] == REMOVE_ALL_MESSAGES:
            merged.clear()
        elif message["id"] in merged:
            merged[message["id"]] = None
        else:
            raise InvalidUpdateError(f"No message has the id {message['id']!r} to remove.")
    return [message for message in merged.values() if message is not None]


class MessagesState(TypedDict):
    """A state with one field, `messages`, which `add_messages` merges."""

    messages: Annotated[list[Message], add_messages]
