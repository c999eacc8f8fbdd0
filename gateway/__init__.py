"""A fleet over HTTP and server-sent events, in a browser, and to other agent ecosystems."""

from covey.protocol.extras import needs

with needs("gateway"):
    from covey.gateway.access import OPERATE, TENANTS, Authenticator, Principal, Tokens
    from covey.gateway.app import Gateway
    from covey.gateway.server import Serving, serve
    from covey.gateway.settings import Settings

__all__ = [
    "OPERATE",
    "TENANTS",
    "Authenticator",
    "Gateway",
    "Principal",
    "Serving",
    "Settings",
    "Tokens",
    "serve",
]
