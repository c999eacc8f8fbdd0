"""Agents that are backed by a model, through pydantic-ai."""

from covey.protocol.extras import needs

with needs("llm"):
    import pydantic_ai

# Its banner would land in agents' logs, and is what starts its daily check for a new version.
pydantic_ai.BANNER_ENABLED = False
