"""What can be set on a gateway, limits included."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from covey.protocol import ConfigError
from covey.protocol.limits import MIB

LOOPBACK, DEFAULT_PORT = "127.0.0.1", 8420
MAX_HEAD = 64 * 1024


@dataclass(frozen=True, kw_only=True)
class Settings:
    # Other sites whose pages may use the gateway, as "https://app.example".
    origins: Collection[str] = ()
    # The roles that are offered over A2A, and over the Synadia Agent Protocol.
    a2a: Collection[str] = ()
    synadia: Collection[str] = ()
    max_body: int = 16 * MIB
    max_connections: int = 4096
    # Seconds. A client that takes twice this to send a request, or reads nothing, is cut off.
    patience: float = 30.0
    # Seconds between comments on a quiet stream, so that proxies keep it open.
    keep_alive: float = 15.0
    # Seconds that calls have to finish once the gateway is told to close.
    grace: float = 5.0

    def __post_init__(self) -> None:
        for name in ("origins", "a2a", "synadia"):
            if isinstance(getattr(self, name), str):
                raise ConfigError(f"`{name}` must be a list, not one string.")
        # As a browser writes it.
        origins = [origin.strip().lower().removesuffix("/") for origin in self.origins]
        object.__setattr__(self, "origins", origins)
        for origin in origins:
            if not re.fullmatch(r"[a-z-]+://[^/*\s]+", origin):
                raise ConfigError(f"{origin!r} is not one site. Write it as https://app.example.")
