"""The server's time, as a process can know it."""

# Clocks drift apart, so the server is asked again this often.
_ASK_EVERY = 60.0
_JUMP = 0.5


class ServerClock:
    """Runs on the monotonic clock, so a jump of this process's wall clock does not move it."""

    def __init__(self, *, monotonic: float, wall: float) -> None:
        self._offset = self._wall_offset = wall - monotonic
        self._asked_at = monotonic

    def read(self, monotonic: float) -> float:
        return monotonic + self._offset

    def correct(self, told: float, *, asked: float, answered: float) -> None:
        """The server read `told` between two monotonic times. Move no further than that demands."""
        self._offset = min(max(self._offset, told - answered), told - asked)

    def should_ask(self, *, monotonic: float, wall: float) -> bool:
        """True once for each reason to ask the server again.

        A jump of the wall clock is one: the machine may have slept, which stops the monotonic
        clock, or the server may have jumped too.
        """
        jumped = abs(wall - monotonic - self._wall_offset) > _JUMP
        if jumped or monotonic > self._asked_at + _ASK_EVERY:
            self._wall_offset, self._asked_at = wall - monotonic, monotonic
            return True
        return False
