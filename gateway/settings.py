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
    """A gateway's options and limits. Times are in seconds.

    Attributes:
        origins: Other sites whose pages may use the gateway, such as "https://app.example".
        a2a: The roles that are offered over A2A.
        synadia: The roles that are offered over the Synadia Agent Protocol.
        sign_out_url: Where the console sends someone who signs out, if a cookie signs them in.
        max_body: The largest request body, in bytes.
        max_connections: How many connections may be open at once.
        patience: A client that takes twice this long to send a request, or reads nothing for as
            long, is disconnected.
        keep_alive: The time between comments on a quiet stream, so that proxies keep it open.
        grace: How long calls have to finish once the gateway is told to close.

    Raises:
        ConfigError: A list is given as one string, or an origin is not a single site.
    """

    origins: Collection[str] = ()
    a2a: Collection[str] = ()
    synadia: Collection[str] = ()
    sign_out_url: str = ""
    max_body: int = 16 * MIB
    max_connections: int = 4096
    patience: float = 30.0
    keep_alive: float = 15.0
    grace: float = 5.0

    def __post_init__(self) -> None:
        for name in ("origins", "a2a", "synadia"):
            if isinstance(getattr(self, name), str):
                raise ConfigError(f"`{name}` must be a list, not one string.")
        # Origins are compared in the form that a browser sends them.
        origins = [origin.strip().lower().removesuffix("/") for origin in self.origins]
        object.__setattr__(self, "origins", origins)
        for origin in origins:
            if not re.fullmatch(r"[a-z-]+://[^/*\s]+", origin):
                raise ConfigError(f"{origin!r} is not one site. Write it as https://app.example.")
