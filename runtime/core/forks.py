"""What a forked child must not share with its parent."""

import os
from io import RawIOBase
from typing import IO, Any
from weakref import WeakSet

_private: WeakSet[RawIOBase] = WeakSet()


def close_in_forks(file: IO[Any] | None) -> None:
    """For a pipe or a lock whose release tells others that this process has ended."""
    # Closing the buffered file would flush the parent's data, and wait for a lock it may hold.
    buffered: Any = getattr(file, "buffer", file)
    _private.add(getattr(buffered, "raw", buffered))


def _close_private_files() -> None:
    for file in list(_private):
        file.close()


os.register_at_fork(after_in_child=_close_private_files)
