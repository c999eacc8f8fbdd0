"""The Python API reference is current, and the docstrings that it is made from are complete."""

import re

import pytest

from docs import write_api as api


def test_the_reference_is_current():
    saved = {file.name: file.read_text() for file in api.FOLDER.glob("*.md")}
    written = api.pages()
    stale = [name for name in saved | written if saved.get(name) != written.get(name)]
    assert stale == [], "Run `make reference`."


def gaps(package):
    for name in api.PUBLIC[package]:
        owner = api.find(package, name)
        for item in [owner, *api.methods(owner)]:
            text = api.docstring(item)
            words = re.findall(r"\w+", text)
            unnamed = [p.name for p in api.parameters(item) if p.name not in words]
            if not text:
                yield f"{item.path} has no docstring"
            elif unnamed:
                yield f"{item.path} does not name {', '.join(unnamed)}"


@pytest.mark.parametrize("package", api.PUBLIC)
def test_each_public_name_and_method_has_a_docstring_that_names_its_arguments(package):
    assert list(gaps(package)) == []


def test_the_methods_that_are_left_out_exist():
    owners = {name: package for package, names in api.PUBLIC.items() for name in names}
    for name, hidden in api.INTERNAL.items():
        assert set(hidden.split()) <= api.members(api.find(owners[name], name)).keys()


def test_an_override_inherits_its_docstring():
    shape, star = (api.source()[f"topologies.shapes.{name}"] for name in ("Shape", "Star"))
    assert api.docstring(api.members(star)["names"]) == shape["names"].docstring.value


def test_the_sections_of_a_docstring_become_lists():
    text = "Adds.\n\nArgs:\n    a: The first,\n        in metres.\n    *b: More."
    text += "\n\nReturns:\n    A sum."
    assert api.markdown(text) == (
        "Adds.\n\n**Args:**\n\n- `a`: The first, in metres.\n- `*b`: More.\n\n**Returns:** A sum."
    )
