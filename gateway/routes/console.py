"""The console's files. They hold no data, so they need no token."""

from importlib.util import find_spec
from pathlib import Path

from starlette.responses import FileResponse, Response

from covey.gateway.context import HttpRequest
from covey.gateway.endpoints import Endpoints
from covey.gateway.errors import NotFound

endpoints = Endpoints()

_FILES = {path.name: path for path in (Path(__file__).parent.parent / "console").iterdir()}
if (plotly := find_spec("plotly")) and plotly.origin:
    _FILES["plotly.js"] = Path(plotly.origin).parent / "package_data" / "plotly.min.js"

# Injected markup could run no script and reach no other site. Plotly needs inline styles.
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


@endpoints.add("GET /", "anyone")
async def page(request: HttpRequest) -> Response:
    return await page_part(request, "index.html")


@endpoints.add("GET /console/{name}", "anyone")
async def page_part(request: HttpRequest, name: str) -> Response:
    if name not in _FILES:
        raise NotFound(f"The console has no file {name!r:.80}. Reload the page.")
    return FileResponse(_FILES[name], headers=_HEADERS)
