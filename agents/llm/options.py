"""The options of a model role, the same in Python and in a fleet file."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from covey.agents.chat.protocol import Count, Dollars
from covey.protocol import ConfigError, suggest

S = TypeVar("S", bound=Struct)

Seconds = Annotated[float, Meta(gt=0, le=86_400)]
_SOME = Meta(min_length=1)


class Limits(Struct, frozen=True):
    """A provider's limits. They hold over every process of the fleet that uses it."""

    requests: Count | None = None
    per: Seconds = 60.0
    concurrency: Count | None = None


class Price(Struct, frozen=True):
    """US dollars for a million tokens."""

    input: Annotated[float, Meta(ge=0, le=1e6)]
    output: Annotated[float, Meta(ge=0, le=1e6)]
    cached_input: Annotated[float, Meta(ge=0, le=1e6)] | None = None


class Endpoint(Struct, kw_only=True):
    model: Any  # "provider:name", the name that `base_url` serves, or a pydantic-ai Model
    base_url: str = ""
    api_key_env: str = ""
    settings: dict[str, Any] = {}
    limits: Limits = Limits()
    price: Price | None = None


class ModelOptions(Endpoint, kw_only=True):
    instructions: str = ""
    description: str = ""
    fallbacks: list[str | Endpoint] = msgspec.field(default_factory=list)
    models: dict[str, Endpoint] = msgspec.field(default_factory=dict)  # that a question may name
    retries: Annotated[int, Meta(ge=0, le=100)] = 3
    max_wait: Seconds = 60.0
    stream: bool = True
    context_tokens: Count | None = None
    token_budget: Count | None = None
    cost_budget: Dollars | None = None
    approval: tuple[str, ...] = ()
    approval_timeout: Annotated[float, Meta(gt=0, le=366 * 86_400)] | None = None


class McpServer(Struct, kw_only=True):
    """A `command` or a `url`. In `env` and `headers`, ${NAME} is an environment variable."""

    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    url: str = ""
    headers: dict[str, str] = {}

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.url):
            raise ValueError("An MCP server has either a `command` or a `url`")


class AgentOptions(ModelOptions, kw_only=True):
    tools: tuple[Any, ...] = ()
    mcp: dict[str, McpServer] = msgspec.field(default_factory=dict)
    at_most_once: tuple[str, ...] = ()
    max_steps: Count = 25
    tool_timeout: Seconds = 600.0


class SupervisorOptions(ModelOptions, kw_only=True):
    workers: Annotated[list[str], _SOME] | Annotated[dict[str, str], _SOME]
    max_steps: Count = 10
    routing_retries: Annotated[int, Meta(ge=0, le=10)] = 2
    worker_timeout: Seconds = 600.0


_COLLECTIONS: dict[str, type[Struct]] = {
    "fallbacks": Endpoint,
    "models": Endpoint,
    "mcp": McpServer,
}
_LISTS = ("tools", "fallbacks", "approval", "at_most_once", "workers")


def read_options(given: Mapping[str, Any], kind: type[S]) -> S:
    try:
        return msgspec.convert(_tidied(given, kind), kind, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"An option is not valid: {error}. Correct it.") from None


def _tidied(given: Any, kind: type[Struct]) -> Any:
    """Keys are read in any letter case, and one name stands for a list of it."""
    if not isinstance(given, Mapping):
        return given
    table: dict[str, Any] = {}
    for key, value in given.items():
        field = key.lower().replace("-", "_")
        if field in ("api_key", "key"):
            raise ConfigError("Keys come from the environment. Name a variable in `api_key_env`.")
        if field not in kind.__struct_fields__:
            raise ConfigError(f"There is no option {key!r}. {suggest(key, kind.__struct_fields__)}")
        if field in table:
            raise ConfigError(f"The option {field!r} is given twice. Remove one.")
        if field in _LISTS and isinstance(value, str):
            value = [value]
        if field in ("limits", "price"):
            value = _tidied(value, Limits if field == "limits" else Price)
        elif field in _COLLECTIONS and isinstance(value, Mapping):
            value = {name: _tidied(item, _COLLECTIONS[field]) for name, item in value.items()}
        elif field in _COLLECTIONS and isinstance(value, list | tuple):
            value = [_tidied(item, _COLLECTIONS[field]) for item in value]
        table[field] = value
    return table
