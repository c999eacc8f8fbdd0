"""The core needs no extra, and whatever needs one names it."""

import subprocess
import sys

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
        assert f"pip install 'covey[{extra}]'" in str(error), (extra, error)
    else:
        sys.exit(f"{extra} was not needed")
"""


def test_without_extras_the_core_loads_and_the_rest_names_its_extra(tmp_path):
    command = [sys.executable, "-c", HIDE_EXTRAS + USE_EVERYTHING]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
