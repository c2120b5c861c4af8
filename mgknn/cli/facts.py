"""What ``mgknn info`` says of a folder or a name, in the keys of the catalog's overview."""

from __future__ import annotations

from typing import Any

from mgknn.arrow import ID
from mgknn.cli import common
from mgknn.cli.overview import moment
from mgknn.storage import manifest
from mgknn.storage.folder import Folder, absolute

_KEYS = (
    *("folder", "kind", "rows", "width", "dtype", "sparse", "metric", "p", "ids", "attributes"),
    *("version", "deleted", "written", "writable", "state"),
)


def of_folder(path: str) -> dict[str, Any]:
    saved = manifest.read(Folder(absolute(path)))
    header, known = saved.header, saved.header.described
    types = {field.name: str(field.type) for field in known.schema or ()}
    ids = types.pop(ID, None)
    return {
        "folder": saved.url,
        "kind": header.model.kind if header.model else "Index",
        "rows": known.n_rows,
        **header.form,
        "metric": header.metric.name,
        "p": header.metric.p or None,
        "ids": ids and ("text" if "string" in ids else "integer"),
        "attributes": types,
        "version": header.version,
        "deleted": header.n_deleted,
        "written": header.written,
    }


def of_name(name: str, scheduler: str | None) -> dict[str, Any]:
    from mgknn.cluster.client.handle import call_catalog

    with common.connected(common.required(scheduler)) as client:
        assert client is not None
        found = call_catalog(client, "overview")["indexes"].get(name)
    if found is None:
        raise ValueError(f"Nothing is published as {name!r}. mgknn status lists what is.")
    if "reason" in found:
        raise common.Failure(f"{name!r} is still loading. {found['reason']}", common.UNHEALTHY)
    return {key: found[key] for key in _KEYS if key in found}


def describe(facts: dict[str, Any]) -> str:
    shown = {key: value for key, value in facts.items() if key != "p" or value}
    shown["attributes"] = ", ".join(f"{n!r} ({kind})" for n, kind in facts["attributes"].items())
    shown["written"] = moment(facts["written"])
    words = {"True": "yes", "False": "no", "None": "none", "": "none"}
    return "\n".join(f"{key:<12}{words.get(str(value), value)}" for key, value in shown.items())
