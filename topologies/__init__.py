"""Computes the routes among the members of a fleet. It does no I/O."""

from covey.topologies.drawing import mermaid, outline
from covey.topologies.routes import Routes
from covey.topologies.shapes import KINDS, Custom, Hierarchical, Mesh, Star, Topology

__all__ = [
    "KINDS",
    "Custom",
    "Hierarchical",
    "Mesh",
    "Routes",
    "Star",
    "Topology",
    "mermaid",
    "outline",
]
