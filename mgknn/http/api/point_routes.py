"""The routes for points."""

from __future__ import annotations

from typing import Any

from starlette.responses import Response

from mgknn.http import models
from mgknn.http.api.table import Access, Call, Routes
from mgknn.http.limits import Rejection
from mgknn.http.payloads import keys
from mgknn.http.payloads.edits import Edit
from mgknn.http.points import bulk, reading, searching, writing

routes = Routes()
_AT = "/collections/{name}/points"


@routes.add(f"POST {_AT}/query", Access.READ)
async def query_points(call: Call, body: models.Query) -> Any:
    """Find the nearest points to a vector or to a point."""
    return {"points": await call.service.joiner.answer(await call.target(), body)}


@routes.add(f"POST {_AT}/query/batch", Access.READ)
async def query_batch(call: Call, body: models.QueryBatch) -> Any:
    """Answer several queries from one version of the collection."""
    found = await call.read(lambda view: searching.answer(view, body.searches))
    return [{"points": points} for points in found]


@routes.add(f"POST {_AT}/query/arrow", Access.READ, models.ArrowOptions)
async def query_arrow(call: Call, body: bytes) -> Any:
    """Answer an Arrow IPC stream of vectors with one of query, id, uuid, score and payload."""
    options = call.options
    assert isinstance(options, models.ArrowOptions)
    found = await call.read(lambda view: bulk.answer(view, body, options))
    return Response(found, media_type=bulk.MEDIA_TYPE)


@routes.add(f"POST {_AT}/search", Access.READ)
async def search_points(call: Call, body: models.Search) -> Any:
    """The older form of a query."""
    return await call.service.joiner.answer(await call.target(), searching.as_query(body))


@routes.add(f"POST {_AT}/search/batch", Access.READ)
async def search_batch(call: Call, body: models.SearchBatch) -> Any:
    """The older form of a batch of queries."""
    queries = [*map(searching.as_query, body.searches)]
    return await call.read(lambda view: searching.answer(view, queries))


@routes.add(f"PUT {_AT}", Access.WRITE)
async def upsert_points(call: Call, body: models.Upsert) -> Any:
    """Add points, or replace those with the same ids."""
    return await call.write(lambda view: writing.upsert(view, body))


@routes.add(f"POST {_AT}", Access.READ)
async def get_points(call: Call, body: models.Retrieve) -> Any:
    """Retrieve points by id."""
    return await call.read(lambda view: reading.encoded(reading.retrieve(view, body)))


@routes.add(f"GET {_AT}/{{id}}", Access.READ)
async def get_point(call: Call) -> Any:
    """Retrieve one point, with its payload and vector."""
    text = call.path["id"]
    given = int(text) if len(text) <= 20 and text.isdecimal() else text
    asked = models.Retrieve(ids=[given], with_vector=True)
    if not (points := await call.read(lambda view: reading.retrieve(view, asked))):
        raise Rejection(f"Not found: no point with id {given}.", 404)
    return points[0]


@routes.add(f"POST {_AT}/scroll", Access.READ)
async def scroll_points(call: Call, body: models.Scroll) -> Any:
    """List points in the order of their ids."""
    return await call.read(lambda view: reading.scroll(view, body))


@routes.add(f"POST {_AT}/count", Access.READ)
async def count_points(call: Call, body: models.Count) -> Any:
    """Count points, exactly."""
    return {"count": await call.read(lambda view: view.index.count(view.where(body.filter)))}


@routes.add(f"POST {_AT}/delete", Access.WRITE)
async def delete_points(call: Call, body: models.Selection) -> Any:
    """Delete points by id or by filter."""
    return await call.write(lambda view: writing.delete(view, body))


@routes.add(f"POST {_AT}/payload", Access.WRITE)
async def set_payload(call: Call, body: models.SetPayload) -> Any:
    """Merge keys into payloads. A null removes its key."""
    key = () if body.key is None else keys.parse(body.key)
    return await call.write(lambda view: writing.set_payload(view, body, key))


@routes.add(f"PUT {_AT}/payload", Access.WRITE)
async def overwrite_payload(call: Call, body: models.SetPayload) -> Any:
    """Replace payloads."""
    if body.key is not None:
        raise Rejection("key is not supported when a payload is overwritten.")
    return await call.write(lambda view: writing.set_payload(view, body, None))


@routes.add(f"POST {_AT}/payload/delete", Access.WRITE)
async def delete_payload(call: Call, body: models.DeletePayload) -> Any:
    """Remove keys from payloads."""
    change = Edit(removed=tuple(map(keys.parse, body.keys)))
    return await call.write(lambda view: writing.edit(view, body, change))


@routes.add(f"POST {_AT}/payload/clear", Access.WRITE)
async def clear_payload(call: Call, body: models.Selection) -> Any:
    """Empty payloads."""
    return await call.write(lambda view: writing.edit(view, body, Edit(replacement="{}")))
