"""Routes as text: an outline for the terminal, and Mermaid."""

from collections.abc import Iterator

from covey.topologies.routes import Direct, Routes, Tree


def mermaid(routes: Routes) -> str:
    """Draw the members and edges of `routes` as the source of a Mermaid graph."""
    # The nodes are numbered, because a member's id could be a Mermaid keyword.
    node = {member: f"n{index}" for index, member in enumerate(routes.members)}
    lines = ["graph TD"]
    lines += [f'    {node[member]}["{_label(routes, member)}"]' for member in routes.members]
    lines += [f"    {node[a]} --- {node[b]}" for a, b in routes.edges()]
    return "\n".join(lines)


def outline(routes: Routes) -> str:
    """Draw `routes` for a terminal: as a tree, or as a line for each member with its neighbours."""
    if isinstance(routes, Tree):
        root = routes.members[0]
        return "\n".join([_label(routes, root), *_subtree(routes, root, "")])
    if isinstance(routes, Direct):
        return "\n".join(f"{member} ── every other member" for member in routes.members)
    return "\n".join(
        f"{_label(routes, member)} ── {', '.join(routes.neighbours(member))}"
        for member in routes.members
    )


def _subtree(tree: Tree, parent: str, indent: str) -> Iterator[str]:
    children = [m for m in tree.neighbours(parent) if tree.parents.get(m) == parent]
    for child in children:
        twig, trunk = ("└── ", "    ") if child == children[-1] else ("├── ", "│   ")
        yield indent + twig + _label(tree, child)
        yield from _subtree(tree, child, indent + trunk)


def _label(routes: Routes, member: str) -> str:
    if member == routes.entry:
        return f"{member} (hub)"
    return f"{member} (relay)" if member in routes.relays else member
