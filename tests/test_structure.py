"""Rules about the whole source that import-linter cannot state."""

import ast
from collections import defaultdict
from pathlib import Path

import grimp
import networkx

ROOT = Path(__file__).parent.parent
FOLDERS = sorted(marker.parent.name for marker in ROOT.glob("*/py.typed"))
FILES = [file for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")]


def imports():
    """Late and type-only imports count."""
    packages = (f"covey.{folder}" for folder in FOLDERS)
    graph = grimp.build_graph(*packages, include_external_packages=True, cache_dir=None)
    return networkx.DiGraph({m: graph.find_modules_directly_imported_by(m) for m in graph.modules})


def test_at_most_six_files_are_in_import_cycles():
    cycles = [
        group for group in networkx.strongly_connected_components(imports()) if len(group) > 1
    ]
    assert sum(map(len, cycles)) <= 6, cycles


def test_only_the_bus_imports_the_nats_client():
    # The benchmarks' peers use the bare client, and the Synadia adapter its service framework.
    allowed = ("covey.runtime.bus.", "covey.bench.", "covey.gateway.synadia")
    assert [m for m in imports().predecessors("nats") if not m.startswith(allowed)] == []


def test_a_class_name_is_used_once():
    homes = defaultdict(list)
    for file in FILES:
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(str(file.relative_to(ROOT)))
    repeated = {name: sorted(files) for name, files in homes.items() if len(files) > 1}
    # LangGraph's store keeps the name that LangGraph gives it, beside that of `Fleet.store`.
    assert repeated.keys() == {"Store"}, repeated
