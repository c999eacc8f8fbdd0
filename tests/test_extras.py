"""The core needs no extra, and whatever needs one names it."""

import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from covey.protocol.extras import how_to_add

ROOT = Path(__file__).parents[1]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]

HIDE_EXTRAS = """
import sys

sys.modules |= dict.fromkeys(
    "a2a httptools huggingface_hub jinja2 ladybug langgraph matplotlib networkx nkeys onnxruntime "
    "opentelemetry plotly pydantic pydantic_ai scipy simpy starlette tokenizers uvicorn".split()
)
"""
USE_EVERYTHING = """
from importlib import import_module

import covey.agents.memory, covey.consensus, covey.runtime, covey.workflows
from covey.cli.main import COMMANDS, main

for name in COMMANDS.keys() - {"gateway"}:
    import_module("covey.cli." + COMMANDS[name][0].partition(":")[0])

def command(*arguments):
    main(arguments, standalone_mode=False)

for extra, use in [
    ("gateway", lambda: command("up", "--console")),
    ("bench", lambda: command("bench", "memory")),
    ("bench", lambda: command("bench", "interfaces")),
    ("bench", lambda: command("bench", "workflows")),
    ("lab", lambda: command("bench", "topology")),
    ("llm", lambda: import_module("covey.agents.llm")),
    ("embeddings", covey.agents.memory.SentenceModel),
    ("nkeys", covey.runtime.Access(url="unused", nkey_file="seed").options),
]:
    try:
        use()
    except Exception as error:
        assert f"Add covey's `{extra}` extra" in str(error), (extra, error)
    else:
        sys.exit(f"{extra} was not needed")
"""


def test_without_extras_the_core_loads_and_the_rest_names_its_extra(tmp_path):
    command = [sys.executable, "-c", HIDE_EXTRAS + USE_EVERYTHING]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("extra", EXTRAS)
def test_the_command_installs_an_extras_packages_here_and_never_asks_an_index_for_covey(extra):
    command = shlex.split(how_to_add(extra).partition("\n")[2])
    assert sys.executable in command[:5]
    given = command[5 if command[0] == "uv" else 4 :]
    wanted = {Requirement(package) for package in EXTRAS[extra] if not package.startswith("covey")}
    assert set(map(Requirement, given)) == wanted


def test_the_docs_list_each_extra():
    listed = (ROOT / "docs/fleets.md").read_text().partition("## Extras")[2]
    assert set(re.findall(r"^\| `(\w+)` \|", listed, re.MULTILINE)) == EXTRAS.keys()
