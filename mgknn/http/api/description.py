"""The routes as OpenAPI, and as a page that needs nothing from elsewhere."""

from __future__ import annotations

import html
import json
import re
from typing import Any

import msgspec

import mgknn
from mgknn.http.api.table import Access, Route
from mgknn.http.points import bulk

_TITLE = "mgknn: exact search through the core of Qdrant's REST interface"
_SECURITY = {
    "api-key": {"type": "apiKey", "in": "header", "name": "api-key"},
    "bearer": {"type": "http", "scheme": "bearer"},
}
_REPLIES = {
    "200": {"description": "Under /collections and /aliases, JSON is {result, status, time}."},
    "default": {"description": "An error, as {status: {error}, time}."},
}


def openapi(routes: list[Route]) -> dict[str, Any]:
    kinds = {
        kind: None for r in routes for kind in (r.body, r.options) if kind not in (None, bytes)
    }
    references, schemas = msgspec.json.schema_components(
        kinds,
        schema_hook=lambda _: {"description": "Not supported, unless it is empty."},
        ref_template="#/components/schemas/{name}",
    )
    bodies = {
        k: {"application/json": {"schema": r}} for k, r in zip(kinds, references, strict=True)
    }
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        path, text = route.path.replace(":path", ""), {"type": "string"}
        options = schemas[route.options.__name__]["properties"] if route.is_limited else {}
        names = re.findall(r"{(\w+)}", path)
        operation = paths.setdefault(path, {})[route.method.lower()] = {
            "summary": route.handler.__doc__,
            "parameters": [
                {"name": n, "in": "path", "required": True, "schema": text} for n in names
            ]
            + [{"name": name, "in": "query", "schema": each} for name, each in options.items()],
            "security": [{name: []} for name in _SECURITY if route.access != Access.ANYONE],
            "responses": _REPLIES,
        }
        if route.body:
            operation["requestBody"] = {"content": bodies.get(route.body, {bulk.MEDIA_TYPE: {}})}
    return {
        "openapi": "3.1.0",
        "info": {"title": _TITLE, "version": mgknn.__version__},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": _SECURITY},
    }


def page(described: dict[str, Any]) -> str:
    def shown(value: object) -> str:
        text = html.escape(json.dumps(value, indent=1), quote=False)
        return (
            "<pre>"
            + re.sub(r"#/components/schemas/(\w+)", r'<a href="#\1">\1</a>', text)
            + "</pre>"
        )

    routes = (
        f"<details><summary><code>{method.upper()} {path}</code> {html.escape(each['summary'])}"
        f"</summary>{shown([each.get('requestBody'), each['parameters']])}</details>"
        for path, methods in described["paths"].items()
        for method, each in methods.items()
    )
    schemas = described["components"]["schemas"].items()
    return "\n".join(
        [
            f'<!doctype html><meta charset="utf-8"><title>mgknn</title><h1>{_TITLE}</h1>',
            '<p>For tools: <a href="openapi.json">openapi.json</a></p><h2>Routes</h2>',
            *routes,
            "<h2>Bodies</h2>",
            *(f'<h3 id="{name}">{name}</h3>{shown(schema)}' for name, schema in schemas),
        ]
    )
