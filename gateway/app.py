"""The gateway as an ASGI application."""

import itertools
import secrets

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from covey.gateway.access import Authenticator
from covey.gateway.disconnects import DisconnectWatcher
from covey.gateway.endpoints import Endpoints
from covey.gateway.exchange import Exchanges
from covey.gateway.routes import calls, chat, console, decisions, members, openapi, runs, tasks
from covey.gateway.settings import Settings
from covey.protocol.extras import needs
from covey.runtime import Fleet
from covey.workflows import Runs

_ROUTES = (calls, tasks, chat, runs, decisions, members, openapi, console)


class Gateway:
    """Make it, and run it, on the fleet's event loop. It keeps nothing that another would need."""

    def __init__(
        self, fleet: Fleet, authenticate: Authenticator, settings: Settings | None = None
    ) -> None:
        self.fleet, self.runs, self.authenticate = fleet, Runs(fleet), authenticate
        self.settings = settings = settings or Settings()
        # Consecutive numbers share their writes.
        self.task_ids = map(f"{secrets.token_hex(8)}-%d".__mod__, itertools.count())
        self.disconnects = DisconnectWatcher(fleet.services, settings.grace)
        self.endpoints = Endpoints(endpoint for module in _ROUTES for endpoint in module.endpoints)
        if settings.a2a:
            with needs("a2a"):
                from covey.gateway.a2a.routes import endpoints
            self.endpoints += endpoints
        self.app: ASGIApp = Exchanges(self).serve
        if settings.origins:
            self.app = CORSMiddleware(
                self.app,
                allow_origins=list(settings.origins),
                allow_methods=["*"],
                allow_headers=["*"],
                allow_credentials=True,
                expose_headers=["location"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            self.fleet.services.check_loop()
            await self.app(scope, receive, send)

    def close(self) -> None:
        """End each stream with an `error` event now, and other requests after the grace period."""
        if not self.disconnects.closed.done():
            self.disconnects.closed.set_result(None)
