"""The OpenAPI document: the gateway's routes, and a route for each handler of the live fleet."""

import asyncio
import contextlib
import inspect
import re
from importlib.metadata import version
from typing import Any, get_args, get_origin

import msgspec

from covey.gateway.context import HttpRequest
from covey.gateway.endpoints import Endpoints, HttpEndpoint
from covey.gateway.errors import Failed, Forbidden
from covey.gateway.routes import calls
from covey.gateway.sse import EventStream
from covey.protocol import CallTimeout

endpoints = Endpoints()

Json = dict[str, Any]

_SCHEMAS = "#/components/schemas/"
_DESCRIBE_WITHIN = 3.0


@endpoints.add("GET /openapi.json")
async def openapi(request: HttpRequest) -> Json:
    """This document. It has the handlers that you may call, of roles with a ready replica."""
    listed = [endpoint for endpoint in request.gateway.endpoints if endpoint.path.startswith("/v1")]
    kinds = [Failed, *(kind for e in listed for kind in (e.takes, *_results(e)))]
    found, components = msgspec.json.schema_components(kinds, ref_template=_SCHEMAS + "{name}")
    schemas = dict(zip(kinds, found, strict=True))
    paths: dict[str, Json] = {}
    for endpoint in listed:
        paths.setdefault(endpoint.path, {})[endpoint.method.lower()] = _operation(endpoint, schemas)
    roles = sorted({m.role for m in request.fleet.members() if m.state == "ready"})
    for more in await asyncio.gather(*(_handlers(request, r, paths, components) for r in roles)):
        paths |= more
    return {
        "openapi": "3.1.0",
        "info": {"title": f"covey fleet {request.fleet.name}", "version": version("covey")},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _results(endpoint: HttpEndpoint) -> tuple[Any, ...]:
    """The type of the response, or the types of its events."""
    if get_origin(endpoint.returns) is not EventStream:
        return (endpoint.returns,)
    (events,) = get_args(endpoint.returns)
    return get_args(events) or (events,)


def _operation(endpoint: HttpEndpoint, schemas: dict[Any, Json]) -> Json:
    summary, _, description = (inspect.getdoc(endpoint.function) or "").partition("\n\n")
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in endpoint.path_names
    ] + [
        {"name": field.name, "in": "query", "schema": msgspec.json.schema(field.type)}
        | ({"required": True} if field.required else {})
        for field in msgspec.structs.fields(endpoint.query)
    ]
    results = [schemas[kind] for kind in _results(endpoint)]
    result = results[0] if len(results) == 1 else {"anyOf": results}
    operation = {
        "operationId": endpoint.name,
        "summary": summary,
        "description": description,
        "tags": [endpoint.function.__module__.rpartition(".")[2]],
        "security": [{"token": ["operate"] if endpoint.audience == "operators" else []}],
        "parameters": parameters,
        "responses": {
            str(endpoint.status): _content(result, get_origin(endpoint.returns) is EventStream),
            "default": _content(schemas[Failed]) | {"description": "What went wrong."},
        },
    }
    if endpoint.takes:
        operation["requestBody"] = _content(schemas[endpoint.takes], required=endpoint.needs_body)
    return operation


def _content(schema: Json, streams: bool = False, **more: Any) -> Json:
    media = "text/event-stream" if streams else "application/json"
    description = "Events, each with such data." if streams else "JSON."
    return {"description": description, "content": {media: {"schema": schema}}, **more}


async def _handlers(request: HttpRequest, role: str, general: Json, components: Json) -> Json:
    """Describe each handler of a role, as the general call route with that handler's types."""
    paths = {}
    with contextlib.suppress(CallTimeout):  # The role's last replica has just gone.
        signatures = await request.fleet.describe(role, timeout=_DESCRIBE_WITHIN)
        members = request.fleet.members(role)
        streaming = {name for m in members for name, method in m.methods.items() if method.streams}
        for method, signature in signatures.items():
            try:
                calls.check_handler(request.fleet, request.principal, role, method)
            except Forbidden:
                continue
            streams, name = method in streaming, f"{role}.{method}"
            verb = "stream" if streams else "call"
            operation = dict(general[f"/v1/{verb}/{{target}}/{{method}}"]["post"])
            del operation["requestBody"]
            result = _hoisted(signature.returns_schema, f"{name}.result", components)
            operation |= {
                "operationId": name,
                "summary": signature.doc.partition("\n")[0] or name,
                "description": signature.doc,
                "tags": [role],
                "parameters": [p for p in operation["parameters"] if p["in"] == "query"],
                "responses": operation["responses"] | {"200": _content(result, streams)},
            }
            if signature.takes_schema is not None:
                payload = _hoisted(signature.takes_schema, f"{name}.payload", components)
                operation["requestBody"] = _content(payload)
            paths[f"/v1/{verb}/{role}/{method}"] = {"post": operation}
    return paths


def _hoisted(schema: Json, prefix: str, components: Json) -> Json:
    """Move a schema's definitions among the components, where two roles' names may not clash."""

    def renamed(name: str) -> str:
        return f"{prefix}.{re.sub(r'[^A-Za-z0-9._-]', '_', name)}"

    text = re.sub(
        r'"#/\$defs/([^"]+)"',
        lambda found: f'"{_SCHEMAS}{renamed(found[1])}"',
        msgspec.json.encode(schema).decode(),
    )
    moved: Json = msgspec.json.decode(text)
    components |= {renamed(name): part for name, part in moved.pop("$defs", {}).items()}
    return moved
