"""What can go wrong with a task or a schedule, apart from what its handler does."""

from collections.abc import Iterable

from covey.protocol import CoveyError, suggest


class UnknownTask(CoveyError, LookupError):
    """No task has this `id`. It was never submitted, or it has expired."""

    def __init__(self, id: str) -> None:
        self.id = id
        super().__init__(
            f"There is no task {id!r}: it was never submitted, or it finished and has expired. "
            "`covey tasks list` shows those that are kept."
        )


class TaskCancelled(CoveyError):
    """The task with this `id` was cancelled, so it has no result."""

    def __init__(self, id: str) -> None:
        self.id = id
        super().__init__(f"The task {id!r} was cancelled. To run it, submit it under a new id.")


class TaskIdInUse(CoveyError):
    """The `id` belongs to different work, which was submitted to `role` and `method`."""

    def __init__(self, id: str, role: str, method: str) -> None:
        self.id = id
        super().__init__(
            f"The id {id!r} belongs to different work, submitted to {role}.{method}. "
            "Use a new id, or repeat that role, method and payload."
        )


class UnknownSchedule(CoveyError, LookupError):
    """No schedule has this `name`. `known` are the names of those that exist."""

    def __init__(self, name: str, known: Iterable[str]) -> None:
        self.name, names = name, list(known)[:50]
        hint = suggest(name, names) if names else "The fleet has none."
        super().__init__(f"There is no schedule {name!r}. {hint}")
