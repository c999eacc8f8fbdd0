"""A LangGraph graph that knows nothing of covey."""

from langgraph.graph import START, MessagesState, StateGraph


def count_words(state: MessagesState) -> dict:
    words = state["messages"][-1].content.split()
    return {"messages": [("ai", f"That has {len(words)} words.")]}


graph = StateGraph(MessagesState).add_node(count_words).add_edge(START, "count_words").compile()
