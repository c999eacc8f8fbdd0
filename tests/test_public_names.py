"""Programs are written against these names, so one is added or removed only on purpose."""

import importlib
import tomllib
from pathlib import Path

import pytest

PINNED = tomllib.loads(Path(__file__).with_name("public_names.toml").read_text())


@pytest.mark.parametrize("package", PINNED)
def test_the_public_names_are_the_pinned_ones(package):
    module = importlib.import_module(package)
    assert sorted(module.__all__) == PINNED[package].split()
    assert [name for name in module.__all__ if not hasattr(module, name)] == []
