"""Agents that are backed by a model, through pydantic-ai."""

from covey.protocol import ConfigError

try:
    import pydantic_ai
except ModuleNotFoundError:
    raise ConfigError("Model agents need pydantic-ai. Install covey[llm].") from None

# Its banner would land in agents' logs, and is what starts its daily check for a new version.
pydantic_ai.BANNER_ENABLED = False
