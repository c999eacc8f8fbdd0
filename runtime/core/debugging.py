"""Whether a person has this process in a debugger, where a handler may stand still for any time."""

import math

# Once the debugger lets go, overdue work needs a moment to hear that it was cancelled.
_RECOVERY = 10.0


class DebuggerState:
    def __init__(self) -> None:
        self._holders: set[object] = set()
        self._released = -math.inf

    def hold(self, holder: object) -> None:
        self._holders.add(holder)

    def release(self, holder: object, *, now: float) -> None:
        self._released = now
        self._holders.discard(holder)

    def excuses(self, *, now: float) -> bool:
        return bool(self._holders) or now < self._released + _RECOVERY


debugger = DebuggerState()
