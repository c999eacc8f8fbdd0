"""Optional dependencies. A missing one is reported by the name of its extra."""

import contextlib
from collections.abc import Iterator

from covey.protocol.errors import ConfigError


@contextlib.contextmanager
def needs(extra: str) -> Iterator[None]:
    """Goes around the imports that `extra` provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{error.name} is not installed. Add its extra: pip install 'covey[{extra}]'"
        ) from None
