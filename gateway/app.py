"""The gateway as an ASGI application."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from covey.gateway.access import Authenticator
from covey.gateway.context import GatewayState
from covey.gateway.dispatch import RequestDispatcher
from covey.gateway.endpoints import Endpoints
from covey.gateway.routes import (
    actors,
    calls,
    chat,
    console,
    decisions,
    markdown,
    members,
    openapi,
    runs,
    schedules,
    tasks,
    threads,
)
from covey.gateway.settings import Settings
from covey.protocol.extras import needs
from covey.runtime import Fleet

_ROUTES = (
    calls,
    tasks,
    actors,
    schedules,
    chat,
    runs,
    threads,
    decisions,
    markdown,
    members,
    openapi,
    console,
)


class Gateway:
    """An ASGI application that serves a fleet over HTTP.

    Make it and run it on the fleet's event loop. Runs and tasks are stored in the fleet, so any
    number of gateways can serve the same clients.

    Args:
        fleet: The fleet to serve.
        authenticate: Returns the principal of each request.
        settings: Limits, allowed origins and the roles to offer over A2A.
    """

    def __init__(
        self, fleet: Fleet, authenticate: Authenticator, settings: Settings | None = None
    ) -> None:
        self.fleet = fleet
        self.settings = settings = settings or Settings()
        endpoints = Endpoints(endpoint for module in _ROUTES for endpoint in module.endpoints)
        if settings.a2a:
            with needs("a2a"):
                from covey.gateway.a2a import routes as a2a
            endpoints += a2a.endpoints
        self.state = GatewayState(fleet, settings, endpoints)
        self.app: ASGIApp = RequestDispatcher(self.state, authenticate).serve
        if settings.origins:
            self.app = CORSMiddleware(
                self.app,
                allow_origins=list(settings.origins),
                allow_methods=["*"],
                allow_headers=["*"],
                allow_credentials=True,
                expose_headers=["location", "next-cursor"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            self.fleet.services.check_loop()
            await self.app(scope, receive, send)

    def close(self) -> None:
        """End each stream with an `error` event now, and other requests after the grace period."""
        if not (closed := self.state.disconnects.closed).done():
            closed.set_result(None)
