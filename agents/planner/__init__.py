"""Finds the cheapest tools that turn what you have into what you want, and runs them."""

from covey.agents.planner.graph import NoPlan, Plan, Step
from covey.agents.planner.planner import GoalUnreached, Help, Planner, Solution
from covey.agents.planner.splitting import Attempt, Impasse, Split, Splitter
from covey.agents.planner.tools import Tool

__all__ = [
    "Attempt",
    "GoalUnreached",
    "Help",
    "Impasse",
    "NoPlan",
    "Plan",
    "Planner",
    "Solution",
    "Split",
    "Splitter",
    "Step",
    "Tool",
]
