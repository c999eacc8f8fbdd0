"""Ready-made agents. Each name is imported when it is first used, since some are heavy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from covey.agents.chat import Approval, Ask, Chart, Reply, Sampling, Series, Table, converse
    from covey.agents.chat.attachments import Attachment
    from covey.agents.chat.blocks import show_chart, show_table
    from covey.agents.chat.emitter import idempotency_key
    from covey.agents.chat.transcripts import transcript
    from covey.agents.errors import ModelFailed, ModelRefused
    from covey.agents.llm.agent import ModelAgent, model_role
    from covey.agents.llm.supervisor import Supervisor, supervisor_role
    from covey.agents.secrets import Token, TokenExpired, secret
    from covey.agents.voting import model_scorer

_HOMES = {
    "chat": ("Approval", "Ask", "Chart", "Reply", "Sampling", "Series", "Table", "converse"),
    "chat.attachments": ("Attachment",),
    "chat.transcripts": ("transcript",),
    "chat.blocks": ("show_chart", "show_table"),
    "chat.emitter": ("idempotency_key",),
    "errors": ("ModelFailed", "ModelRefused"),
    "llm.agent": ("ModelAgent", "model_role"),
    "llm.supervisor": ("Supervisor", "supervisor_role"),
    "secrets": ("Token", "TokenExpired", "secret"),
    "voting": ("model_scorer",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "Approval",
    "Ask",
    "Attachment",
    "Chart",
    "ModelAgent",
    "ModelFailed",
    "ModelRefused",
    "Reply",
    "Sampling",
    "Series",
    "Supervisor",
    "Table",
    "Token",
    "TokenExpired",
    "converse",
    "idempotency_key",
    "model_role",
    "model_scorer",
    "secret",
    "show_chart",
    "show_table",
    "supervisor_role",
    "transcript",
]
