"""Who is asking, and what they may use."""

import sys
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from hashlib import sha256
from pkgutil import resolve_name

from starlette.requests import HTTPConnection

from covey.gateway.errors import Forbidden
from covey.protocol import ConfigError, key_token

OPERATE = "operate"
"""The scope of an operator, who may use every role, thread, task and route."""

TENANTS = "tenants"
"""The scope of a principal that serves several tenants, and says whose work goes first."""

SHORTEST_TOKEN = 16


def prefix_of(owner: str) -> str:
    """What an owner's task ids, actors' keys and tenants begin with. An operator's have nothing."""
    return owner and f"~{key_token(owner)}~"


@dataclass(frozen=True)
class Principal:
    """An authenticated caller, and what it may use.

    Args:
        name: A name that no other principal has. It marks the threads and tasks that this one owns.
        allow: The roles and "role.method" names that it may use, or "*" for all of them.
        scopes: `OPERATE` opens every role, everyone's threads and tasks, and the operator routes.
            `TENANTS` lets it name tenants of its own and give priorities above 0.

    Raises:
        ConfigError: The name is empty, or `allow` or `scopes` is a single string.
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
        """Whether it has the scope `OPERATE`."""
        return OPERATE in self.scopes

    @property
    def owner(self) -> str:
        """The owner recorded on its threads. It is empty for an operator, who may open any."""
        return "" if self.operates else self.name

    def may(self, role: str, method: str) -> bool:
        """Return whether it may use the handler `method` of `role`."""
        allow = self.allow
        return self.operates or role in allow or "*" in allow or f"{role}.{method}" in allow

    def check(self, role: str, method: str) -> None:
        """Raise `Forbidden` unless it may use the handler `method` of `role`."""
        if not self.may(role, method):
            raise Forbidden(f"{self.name} may not use {role}.{method}. Ask an operator for it.")

    def tenant(self, named: str | None = None) -> str:
        """Return the tenant of its work, which for an operator is only what it has `named`.

        Raises:
            Forbidden: It named one without the scope `TENANTS`, which would escape its caps.
        """
        prefix = prefix_of(self.owner)
        name = (named or "").removeprefix(prefix)
        if name and not (self.operates or TENANTS in self.scopes):
            raise Forbidden(
                f"{self.name} is one tenant. Leave out `tenant`, or ask for the scope {TENANTS!r}."
            )
        return prefix + name

    def check_priority(self, priority: int | None) -> None:
        """Raise `Forbidden` if `priority` would put it ahead of others without `TENANTS`."""
        if priority and priority > 0 and not (self.operates or TENANTS in self.scopes):
            raise Forbidden(
                f"{self.name} may not go ahead of other tenants. Give a `priority` of 0 or less, "
                f"or ask for the scope {TENANTS!r}."
            )

    def check_operates(self, action: str) -> None:
        """Raise `Forbidden`, with a message that names `action`, unless it is an operator."""
        if not self.operates:
            raise Forbidden(
                f"{action} needs the scope {OPERATE!r}, which {self.name} does not have."
            )


Authenticator = Callable[[HTTPConnection], Principal | Awaitable[Principal | None] | None]
"""Returns a request's principal, or None to refuse it. It must be async if it does any I/O."""


class Tokens:
    """An authenticator that knows each principal by a bearer token.

    Args:
        principals: Each principal, by its token.

    Raises:
        ConfigError: A token is shorter than 16 characters, holds a space or is not ASCII.
    """

    def __init__(self, principals: Mapping[str, Principal]) -> None:
        for token, principal in principals.items():
            if len(token) < SHORTEST_TOKEN or token.split() != [token] or not token.isascii():
                raise ConfigError(
                    f"The token of {principal.name} must be {SHORTEST_TOKEN} or more ASCII "
                    "characters with no space. Make one with `openssl rand -hex 24`."
                )
        # Tokens are looked up by digest, so that a look-up's timing reveals nothing about them.
        self._known = {sha256(t.encode()).digest(): who for t, who in principals.items()}

    def __call__(self, request: HTTPConnection) -> Principal | None:
        for name, value in request.scope["headers"]:
            if name == b"authorization" and value[:7].lower() == b"bearer ":
                return self._known.get(sha256(value[7:].strip()).digest())
        return None


def load_authenticator(name: str) -> Authenticator:
    """Import the authenticator named "module:attribute", trying the current folder first."""
    sys.path.insert(0, "")
    try:
        found: Authenticator = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"{name} cannot be loaded: {error}. Give module:attribute.") from None
    if not callable(found):
        raise ConfigError(f"{name} is no authenticator. Name a function, or a Tokens.")
    return found
