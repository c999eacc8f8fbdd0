"""What travels between agents: envelopes, names, limits and errors. No I/O."""

from covey.protocol.errors import CoveyError

__all__ = ["CoveyError"]
