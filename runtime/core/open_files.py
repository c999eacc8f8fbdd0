"""The limit on a process's open files, which shells often set to 1,024 or even 256."""

import contextlib
import resource


def allow_open_files(count: int) -> None:
    """Raise the soft limit, with room to spare, as far as the system allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with contextlib.suppress(ValueError):
            wanted = 2 * count if hard == resource.RLIM_INFINITY else min(2 * count, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
