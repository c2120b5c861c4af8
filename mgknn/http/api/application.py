"""The ASGI application, and the routes that concern the service itself."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette import routing
from starlette.applications import Starlette
from starlette.responses import HTMLResponse, PlainTextResponse, Response

import mgknn
from mgknn.http import models
from mgknn.http.api import collection_routes, description, point_routes
from mgknn.http.api.endpoint import Endpoint, as_json
from mgknn.http.api.guards import Admission, Keys
from mgknn.http.api.metrics import Metrics
from mgknn.http.api.table import Access, Call, Route, Routes, Service
from mgknn.http.collections.registry import Registry
from mgknn.http.limits import Rejection
from mgknn.http.points.joining import Joiner

#: The release of Qdrant whose protocol this is. Clients warn unless theirs is within 0.1 of it.
PROTOCOL = "1.21.0"

routes = Routes([*point_routes.routes, *collection_routes.routes])


@routes.add("GET /", Access.ANYONE)
async def root(call: Call) -> Response:
    """The versions of mgknn and of the protocol."""
    return as_json({"title": f"mgknn {mgknn.__version__}", "version": PROTOCOL})


@routes.add("GET /healthz", Access.ANYONE)
@routes.add("GET /livez", Access.ANYONE)
async def alive(call: Call) -> Response:
    """200 while the process answers."""
    return PlainTextResponse("alive")


@routes.add("GET /readyz", Access.ANYONE)
async def ready(call: Call) -> Response:
    """200 once the collections have been opened, while the folder and the scheduler answer."""
    if call.registry.problem:
        raise Rejection(call.registry.problem, 503)
    return PlainTextResponse("ready")


@routes.add("GET /metrics", Access.READ)
async def metrics(call: Call) -> Response:
    """For Prometheus."""
    return Response(generate_latest(call.service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@functools.cache
def _described() -> dict[str, Any]:
    return description.openapi(routes)


@routes.add("GET /openapi.json", Access.ANYONE)
async def openapi(call: Call) -> Response:
    """This description, as OpenAPI."""
    return as_json(_described())


@routes.add("GET /docs", Access.ANYONE)
async def docs(call: Call) -> Response:
    """This description, as a page."""
    return HTMLResponse(description.page(_described()))


async def _lacking(call: Call) -> None:
    raise Rejection(f"This request to /{call.path['other']} is not supported. /docs lists what is.")


def application(registry: Registry, keys: Keys, admission: Admission, timeout: float) -> Starlette:
    measured = Metrics()
    measured.in_flight.set_function(lambda: admission.requests)
    service = Service(registry, Joiner(registry, measured.joined.observe), measured)
    rest = Route("ANY", "/{other:path}", Access.READ, _lacking, None, models.Options)

    def mounted(route: Route) -> routing.Route:
        endpoint = Endpoint(route, service, keys, admission, timeout)
        return routing.Route(
            route.path, endpoint, methods=None if route is rest else [route.method]
        )

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        upkeep = asyncio.create_task(registry.keep_open())
        yield
        upkeep.cancel()
        await registry.close()

    return Starlette(routes=[*map(mounted, [*routes, rest])], lifespan=lifespan)
