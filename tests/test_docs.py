"""The docs' examples run.

A block with title="NAME" is saved as that file. Each other `python` block then runs as a script.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)
RUNNABLE = [page for page in PAGES if "```python\n" in page.read_text()]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_a_pages_examples_run(page, tmp_path):
    for number, (language, title, text) in enumerate(BLOCK.findall(page.read_text())):
        if title or language == "python":
            file = tmp_path / (title or f"example_{number}.py")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        if language == "python" and not title:
            done = subprocess.run(
                [sys.executable, file], cwd=tmp_path, capture_output=True, text=True
            )
            assert done.returncode == 0, f"{text}\n{done.stderr}"


def test_the_reference_of_commands_is_current_and_explains_each_option():
    written = subprocess.check_output([sys.executable, ROOT / "docs/write_cli.py"], text=True)
    assert written == (ROOT / "docs/cli.md").read_text(), "Run `make reference`."
    assert re.findall(r"^\| `--.*` \| (?:\[.*\])? \|$", written, re.MULTILINE) == []


def test_links_between_pages_lead_somewhere():
    for page in [*PAGES, ROOT / "CONTRIBUTING.md", *ROOT.glob("examples/*/README.md")]:
        prose = BLOCK.sub("", page.read_text())
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
