"""The routes for collections and aliases."""

from __future__ import annotations

from typing import Any

import msgspec

from mgknn.http import models
from mgknn.http.api.table import COMPLETED, Access, Call, Routes
from mgknn.http.collections.catalog import is_name, not_found
from mgknn.http.collections.view import View
from mgknn.http.limits import Rejection

routes = Routes()
_AT = "/collections/{name}"


@routes.add("GET /collections", Access.READ)
async def get_collections(call: Call) -> Any:
    """List the collections, and the published indexes that fit the protocol."""
    known = await call.registry.catalog.get()
    others = {*filter(is_name, await call.registry.published())} - {*known.aliases}
    fitting = [name for name in others if await call.registry.exists(name)]
    return {"collections": [{"name": name} for name in sorted({*known.collections, *fitting})]}


def _info(view: View) -> dict[str, Any]:
    params = {"size": view.width, "distance": view.distance}
    return {
        "status": "green",
        "optimizer_status": "ok",
        "points_count": view.index.count(),
        "indexed_vectors_count": 0,
        "segments_count": 1,
        "payload_schema": {},
        # Clients insist on these settings. An m of 0 says that there is no graph.
        "config": {
            "params": {"vectors": {view.vector: params} if view.vector else params},
            "hnsw_config": {"m": 0, "ef_construct": 100, "full_scan_threshold": 10_000},
            "optimizer_config": {
                "deleted_threshold": 0.2,
                "vacuum_min_vector_number": 1000,
                "default_segment_number": 0,
                "flush_interval_sec": 0,
            },
            "wal_config": {"wal_capacity_mb": 1, "wal_segments_ahead": 0},
        },
    }


@routes.add(f"GET {_AT}", Access.READ)
async def get_collection(call: Call) -> Any:
    """Describe a collection."""
    return await call.read(_info)


@routes.add(f"GET {_AT}/exists", Access.READ)
async def collection_exists(call: Call) -> Any:
    """Tell whether a collection exists."""
    return {"exists": await call.registry.exists(call.path["name"])}


@routes.add(f"PUT {_AT}", Access.WRITE)
async def create_collection(call: Call, body: models.CreateCollection) -> Any:
    """Create a collection."""
    is_named = all(isinstance(each, dict) for each in body.vectors.values())
    named = body.vectors if is_named else {"": body.vectors}
    if len(named) != 1:
        raise Rejection(
            "A point has one dense vector. Several vectors, or none, are not supported."
        )
    ((vector, params),) = named.items()
    if len(vector) > 255:
        raise Rejection("A vector's name has at most 255 characters.")
    checked = models.converted(params, models.VectorParams, "vectors")
    await call.registry.create(call.path["name"], vector, checked)
    return True


@routes.add(f"DELETE {_AT}", Access.WRITE)
async def delete_collection(call: Call) -> Any:
    """Delete a collection, with its files and aliases."""
    return await call.registry.delete(call.path["name"])


async def _check_exists(call: Call) -> None:
    if not await call.registry.exists(call.path["name"]):
        raise not_found(call.path["name"])


@routes.add(f"PATCH {_AT}", Access.WRITE)
async def update_collection(call: Call, body: models.UpdateCollection) -> Any:
    """Accepted, and changes nothing: there is no approximate index to tune."""
    await _check_exists(call)
    return True


@routes.add(f"PUT {_AT}/index", Access.WRITE)
async def create_field_index(call: Call, body: models.CreateIndex) -> Any:
    """Accepted, and changes nothing: every key can be filtered."""
    await _check_exists(call)
    return COMPLETED


@routes.add(f"DELETE {_AT}/index/{{field:path}}", Access.WRITE)
async def delete_field_index(call: Call) -> Any:
    """Accepted, and changes nothing."""
    await _check_exists(call)
    return COMPLETED


@routes.add("POST /collections/aliases", Access.WRITE)
async def update_aliases(call: Call, body: models.ChangeAliases) -> Any:
    """Create, rename and delete aliases, all in one step."""
    if any(msgspec.structs.astuple(action).count(None) != 2 for action in body.actions):
        raise Rejection("An action is one of create_alias, rename_alias and delete_alias.")
    await call.registry.change_aliases(body.actions)
    return True


@routes.add("GET /aliases", Access.READ)
@routes.add(f"GET {_AT}/aliases", Access.READ)
async def get_aliases(call: Call) -> Any:
    """List aliases."""
    aliases = sorted((await call.registry.catalog.get()).aliases.items())
    wanted = [(alias, to) for alias, to in aliases if call.path.get("name", to) == to]
    return {"aliases": [{"alias_name": alias, "collection_name": to} for alias, to in wanted]}
