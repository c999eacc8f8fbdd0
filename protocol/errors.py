"""Every error that covey raises. Each says what happened, then what to do."""


class CoveyError(Exception):
    """The base of every covey error."""
