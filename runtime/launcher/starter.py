"""The files that `covey init` writes."""

from pathlib import Path

from covey.protocol import ConfigError

FIRST_CALL = """covey call reader count '{"text": "to be or not to be"}'"""

_FILES = {
    "fleet.toml": """\
name = "starter"
topology = "mesh"  # or "star", or "hierarchical"

[agents.reader]
run = "readers:reader"  # module:attribute
replicas = 2            # one process each
""",
    "readers.py": """\
from collections import Counter
from dataclasses import dataclass

from covey.runtime import Agent

reader = Agent("reader")


@dataclass
class Doc:
    text: str


@reader.handler
async def count(doc: Doc) -> dict[str, int]:
    return Counter(doc.text.lower().split())
""",
}


def write(folder: Path) -> list[Path]:
    paths = [folder / name for name in _FILES]
    if existing := [str(path) for path in paths if path.exists()]:
        raise ConfigError(f"{' and '.join(existing)} would be overwritten. Choose an empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for path in paths:
        path.write_text(_FILES[path.name])
    return paths
