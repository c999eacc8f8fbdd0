"""How to talk to a model agent, a supervisor or a worker. It needs no model library."""

from covey.agents.chat.blocks import Block, Chart, Series, Table
from covey.agents.chat.client import chat_events, converse, run_request
from covey.agents.chat.protocol import (
    Approval,
    Ask,
    BlockShown,
    ChatEvent,
    HandedOff,
    ModelUsed,
    Replied,
    Reply,
    Report,
    Sampling,
    TextWritten,
    ToolCalled,
    ToolReturned,
    Turn,
    Usage,
)

__all__ = [
    "Approval",
    "Ask",
    "Block",
    "BlockShown",
    "Chart",
    "ChatEvent",
    "HandedOff",
    "ModelUsed",
    "Replied",
    "Reply",
    "Report",
    "Sampling",
    "Series",
    "Table",
    "TextWritten",
    "ToolCalled",
    "ToolReturned",
    "Turn",
    "Usage",
    "chat_events",
    "converse",
    "run_request",
]
