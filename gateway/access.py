"""Who is asking, and what they may use."""

import sys
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from hashlib import sha256
from pkgutil import resolve_name

from starlette.requests import HTTPConnection

from covey.gateway.errors import Forbidden
from covey.protocol import ConfigError

OPERATE = "operate"
SHORTEST_TOKEN = 16


@dataclass(frozen=True)
class Principal:
    """It may use the roles and "role.method"s in `allow`, or with "*" all of them.

    The scope OPERATE opens every role, everyone's threads and tasks, and the operator routes.
    """

    name: str
    allow: Collection[str] = ()
    scopes: Collection[str] = ()

    def __post_init__(self) -> None:
        if not self.name or not isinstance(self.name, str):
            raise ConfigError(f"A principal is named {self.name!r}. Give text that is its alone.")
        if isinstance(self.allow, str) or isinstance(self.scopes, str):
            raise ConfigError(f"{self.name}'s `allow` and `scopes` must be lists, not one string.")

    @property
    def operates(self) -> bool:
        return OPERATE in self.scopes

    @property
    def owner(self) -> str:
        """What its threads are marked with. No mark opens any thread."""
        return "" if self.operates else self.name

    def may(self, role: str, method: str) -> bool:
        allow = self.allow
        return self.operates or role in allow or "*" in allow or f"{role}.{method}" in allow

    def check(self, role: str, method: str) -> None:
        if not self.may(role, method):
            raise Forbidden(f"{self.name} may not use {role}.{method}. Ask an operator for it.")

    def check_operates(self, action: str) -> None:
        if not self.operates:
            raise Forbidden(
                f"{action} needs the scope {OPERATE!r}, which {self.name} does not have."
            )


# Gives None for a stranger. One that waits for anything must be async.
Authenticator = Callable[[HTTPConnection], Principal | Awaitable[Principal | None] | None]


class Tokens:
    """An authenticator that knows each principal by a bearer token."""

    def __init__(self, principals: Mapping[str, Principal]) -> None:
        for token, principal in principals.items():
            if len(token) < SHORTEST_TOKEN or token.split() != [token] or not token.isascii():
                raise ConfigError(
                    f"The token of {principal.name} must be {SHORTEST_TOKEN} or more ASCII "
                    "characters with no space. Make one with `openssl rand -hex 24`."
                )
        # By digest, so that the time a look-up takes says nothing about any token.
        self._known = {sha256(t.encode()).digest(): who for t, who in principals.items()}

    def __call__(self, request: HTTPConnection) -> Principal | None:
        for name, value in request.scope["headers"]:
            if name == b"authorization" and value[:7].lower() == b"bearer ":
                return self._known.get(sha256(value[7:].strip()).digest())
        return None


def load_authenticator(name: str) -> Authenticator:
    """The one that "module:attribute" names, looked for in the current folder first."""
    sys.path.insert(0, "")
    try:
        found: Authenticator = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"{name} cannot be loaded: {error}. Give module:attribute.") from None
    if not callable(found):
        raise ConfigError(f"{name} is no authenticator. Name a function, or a Tokens.")
    return found
