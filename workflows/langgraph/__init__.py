"""LangGraph's own graphs on a fleet. This needs the `langgraph` extra."""

from covey.protocol.extras import needs

with needs("langgraph"):
    from covey.workflows.langgraph.checkpointer import Checkpointer
    from covey.workflows.langgraph.hosting import host
    from covey.workflows.langgraph.store import Store

__all__ = ["Checkpointer", "Store", "host"]
