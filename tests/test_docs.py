"""The docs' examples run.

A block with title="NAME" is saved as that file. Each other `python` block then runs as a script.
"""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)
RUNNABLE = [
    pytest.param(page, marks=() if page.parent == ROOT else pytest.mark.heavy)
    for page in PAGES
    if "```python\n" in page.read_text()
]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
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


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_between_pages_lead_somewhere():
    for page in [*PAGES, *ROOT.glob("C*.md"), *ROOT.glob("examples/*/README.md")]:
        prose = BLOCK.sub("", page.read_text())
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {name}#{anchor}"


def test_the_files_that_the_architecture_names_exist():
    text = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`([\w/]+(?:\.py|\.toml|/))`", text)
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_diagram_of_layers_matches_the_contracts():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    contracts = settings["tool"]["importlinter"]["contracts"]
    [runtime] = [c["layers"] for c in contracts if c.get("containers") == ["covey.runtime"]]
    [folders] = [c["layers"] for c in contracts if "covey.runtime" in c.get("layers", ())]
    diagram = BLOCK.search((ROOT / "docs/architecture.md").read_text())[3]
    layer = r"(\w+(?: \| \w+)*)"
    assert re.findall(f"^[│└─]+ +{layer}", diagram, re.MULTILINE) == runtime
    assert re.findall(f"^{layer}", diagram, re.MULTILINE) == [
        name.replace("covey.", "") for name in folders
    ]
