"""Schedules, for operators."""

from covey.gateway.context import HttpRequest
from covey.gateway.endpoints import Endpoints
from covey.gateway.routes.tasks import Submitted
from covey.runtime.durable.schedule_records import ScheduleStatus

endpoints = Endpoints()


@endpoints.add("GET /v1/schedules", "operators")
async def list_schedules(request: HttpRequest) -> list[ScheduleStatus]:
    """Every schedule, with its next and last tick."""
    return await request.fleet.schedules.list()


@endpoints.add("POST /v1/schedules/{name}/pause", "operators")
async def pause_schedule(request: HttpRequest, name: str) -> ScheduleStatus:
    """Stop a schedule from ticking."""
    return await request.fleet.schedules.pause(name)


@endpoints.add("POST /v1/schedules/{name}/resume", "operators")
async def resume_schedule(request: HttpRequest, name: str) -> ScheduleStatus:
    """Let a paused schedule tick again."""
    return await request.fleet.schedules.resume(name)


@endpoints.add("POST /v1/schedules/{name}/trigger", "operators", status=202)
async def trigger_schedule(request: HttpRequest, name: str) -> Submitted:
    """Submit a schedule's task now."""
    return Submitted((await request.fleet.schedules.trigger(name)).id, created=True)
