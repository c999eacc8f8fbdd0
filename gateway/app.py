"""The gateway as an ASGI application."""

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from covey.gateway.access import Authenticator
from covey.gateway.errors import Failed, NotFound, Problem, WrongMethod, needs_extra
from covey.gateway.exchange import Exchange, respond
from covey.gateway.routes import calls, chat, console, decisions, members, openapi, runs, tasks
from covey.gateway.settings import Settings
from covey.gateway.vigil import Vigil
from covey.runtime import Fleet
from covey.workflows import Runs

# Routes are tried in this order, so the busiest come first.
_ROUTES = (calls, tasks, chat, runs, decisions, members, openapi, console)


class Gateway:
    """Make it, and run it, on the fleet's event loop. It keeps nothing that another would need."""

    def __init__(
        self, fleet: Fleet, authenticate: Authenticator, settings: Settings | None = None
    ) -> None:
        self.fleet, self.runs, self.authenticate = fleet, Runs(fleet), authenticate
        self.settings = settings = settings or Settings()
        self.vigil = Vigil(fleet.node.services, settings.grace)
        self.endpoints = [endpoint for module in _ROUTES for endpoint in module.endpoints]
        if settings.a2a:
            with needs_extra("a2a"):
                from covey.gateway.a2a.routes import endpoints
            self.endpoints += endpoints
        routes = [Route(e.path, Exchange(self, e), methods=[e.method]) for e in self.endpoints]
        self._router = Router(routes, redirect_slashes=False)
        self._app: ASGIApp = self._route
        if settings.origins:
            self._app = CORSMiddleware(
                self._route,
                allow_origins=list(settings.origins),
                allow_methods=["*"],
                allow_headers=["*"],
                allow_credentials=True,
                expose_headers=["location"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    def close(self) -> None:
        """End each stream with an `error` event now, and other requests after the grace period."""
        if not self.vigil.closed.done():
            self.vigil.closed.set_result(None)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # with one, the router raises where it would answer in plain text
        if raw_path := scope.get("raw_path"):
            scope["path"] = raw_path.decode("latin-1")  # an id may hold an escaped slash
        try:
            await self._router.app(scope, receive, send)
        except HTTPException as error:
            kind = WrongMethod if error.status_code == WrongMethod.status else NotFound
            route = f"{scope['method']} {scope['path']:.200}"
            problem = Problem.of(kind(f"There is no route {route}. /openapi.json lists them."))
            await respond(send, problem.status, Failed(problem))
