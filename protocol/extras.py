"""Optional dependencies. A missing one is reported with its extra, and how to install that."""

import contextlib
import shlex
import sys
from collections.abc import Iterator

from covey.protocol.errors import ConfigError


@contextlib.contextmanager
def needs(extra: str) -> Iterator[None]:
    """Wrap the imports that `extra` provides, and raise ConfigError if one is missing."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(f"{error.name} is not installed. {how_to_add(extra)}") from None


def how_to_add(extra: str) -> str:
    """Give the command that installs the extra's packages.

    It names them one by one, because covey is in no package index and its source may be gone.
    """
    from importlib.metadata import distribution  # slow to import

    covey = distribution("covey")
    declared = (requirement.partition("; ") for requirement in covey.requires or ())
    packages = [package for package, _, marker in declared if marker == f'extra == "{extra}"']
    packages = [package for package in packages if not package.startswith("covey[")]
    # An environment that uv made has no pip.
    if (covey.read_text("INSTALLER") or "").strip() == "uv":
        installer = ["uv", "pip", "install", "--python", sys.executable]
    else:
        installer = [sys.executable, "-m", "pip", "install"]
    return f"Add covey's `{extra}` extra:\n  {shlex.join([*installer, *packages])}"
