"""A graph as nodes and edges, and as Mermaid."""

import re

from msgspec import Struct

from covey.workflows.control import END, START
from covey.workflows.graph.plan import Blueprint


class DrawnEdge(Struct, frozen=True):
    source: str
    target: str
    label: str = ""
    conditional: bool = False


class Drawing(Struct, frozen=True):
    nodes: list[str]
    edges: list[DrawnEdge]

    def draw_mermaid(self) -> str:
        ids = {name: f"n{index}" for index, name in enumerate(self.nodes)}
        lines = ["graph TD"]
        for name, id in ids.items():
            shape = "([{}])" if name in (START, END) else "({})"
            lines.append(f"    {id}{shape.format(_quote(name))}")
        for edge in self.edges:
            arrow = "-.->" if edge.conditional else "-->"
            label = f"|{_quote(edge.label)}|" if edge.label else ""
            lines.append(f"    {ids[edge.source]} {arrow}{label} {ids[edge.target]}")
        return "\n".join(lines) + "\n"


def _quote(text: str) -> str:
    """Anything that Mermaid could read as syntax, markup or Markdown becomes an entity."""
    plain = re.sub(r"[^\w .,-]|(?<![^\W_])_|_(?![^\W_])", lambda mark: f"#{ord(mark[0])};", text)
    return f'"{plain}"'


def draw(graph: Blueprint) -> Drawing:
    names = [*graph.nodes, END]
    edges: list[DrawnEdge] = []
    for name, node in graph.nodes.items():
        leaving = [DrawnEdge(name, end) for end in (*node.edges, *(j.target for j in node.joins))]
        leaving += [
            DrawnEdge(name, end, conditional=True) for end in node.destinations if end in names
        ]
        for branch in node.branches:
            # A router that declares no paths may lead anywhere.
            ends = branch.ends or {end: end for end in names if end != START}
            leaving += [
                DrawnEdge(name, end, "" if choice == end else str(choice), conditional=True)
                for choice, end in ends.items()
            ]
        edges += leaving or [DrawnEdge(name, END)]
        if node.error_edge:
            edges.append(DrawnEdge(name, node.error_edge, "error", conditional=True))
    return Drawing(names, edges)
