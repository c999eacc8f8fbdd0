"""Computes the routes among the members of a fleet. It does no I/O."""

from covey.topologies.drawing import mermaid, outline
from covey.topologies.routes import Routes
from covey.topologies.shapes import (
    KINDS,
    Chain,
    Custom,
    Hierarchical,
    Mesh,
    RandomGraph,
    SmallWorld,
    Star,
    Topology,
)

__all__ = [
    "KINDS",
    "Chain",
    "Custom",
    "Hierarchical",
    "Mesh",
    "RandomGraph",
    "Routes",
    "SmallWorld",
    "Star",
    "Topology",
    "mermaid",
    "outline",
]
