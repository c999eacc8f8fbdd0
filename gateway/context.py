"""What routes and protocol adapters are handed, so that none of them imports the application."""

import itertools
import secrets
from dataclasses import dataclass

from starlette.types import Scope

from covey.gateway.access import Principal
from covey.gateway.disconnects import DisconnectWatcher
from covey.gateway.endpoints import Endpoints
from covey.gateway.settings import Settings
from covey.runtime import Fleet
from covey.workflows import Runs


class GatewayState:
    """What all the requests of one gateway share."""

    def __init__(self, fleet: Fleet, settings: Settings, endpoints: Endpoints) -> None:
        self.fleet, self.settings, self.endpoints = fleet, settings, endpoints
        self.runs = Runs(fleet)
        self.disconnects = DisconnectWatcher(fleet.services, settings.grace)
        # Tasks with consecutive ids can be stored in one batch.
        self.task_ids = map(f"{secrets.token_hex(8)}-%d".__mod__, itertools.count())


@dataclass(slots=True)
class HttpRequest:
    """One request, and who made it."""

    gateway: GatewayState
    fleet: Fleet
    principal: Principal
    scope: Scope
    headers: dict[bytes, bytes]

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")
