"""What ``mgknn upsert`` and ``mgknn delete`` do, to a folder or to a published index."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa

import mgknn
from mgknn.arrow import ID
from mgknn.cli import common, sources
from mgknn.errors import OF_ESTIMATOR
from mgknn.index.index import Index
from mgknn.inputs import bits
from mgknn.inputs.attributes import fitted
from mgknn.inputs.matrices import as_type
from mgknn.progress import Progress
from mgknn.storage import manifest
from mgknn.storage.contents import Contents, Header, regrouped
from mgknn.storage.folder import Folder, absolute
from mgknn.storage.readers.text import INTEGER


@dataclass(frozen=True)
class Target:
    shown: str
    header: Header
    #: For a folder this ousts its writer, so it comes after all that can be checked without.
    open: Callable[[], AbstractContextManager[Index]]


@contextmanager
def target(path: str | None, name: str | None, scheduler: str | None) -> Iterator[Target]:
    common.check_one(path, name)
    if path is None:
        with common.attached(str(name), scheduler) as index:
            index._check_writable()
            with index._frozen() as fixed:
                header = fixed._header()
            yield Target(repr(name), header, lambda: nullcontext(index))
        return
    saved = manifest.read(Folder(absolute(path)))
    if saved.header.model:
        raise ValueError(OF_ESTIMATOR)
    with common.connected(scheduler) as client:
        yield Target(saved.url, saved.header, partial(_opened, path, client))


@contextmanager
def _opened(path: str, client: Any) -> Iterator[Index]:
    """Nothing is searched, and the folder is the durable copy."""
    with mgknn.load(path, writable=True, client=client, device="cpu", replicas=1) as index:
        yield index
        try:
            index._compact(wholly=False)  # No writer stays to do it in the background.
        except (OSError, ValueError, mgknn.ClusterError) as error:
            warnings.warn(f"The change is made, but not merged: {error}", stacklevel=1)


def upsert(to: Target, rows: Contents) -> int:
    """Returns the index's version afterwards."""
    known, done = rows.header.described, 0
    with Progress(None, "mgknn upsert") as progress, ExitStack() as stack:
        blocks = regrouped(rows.excerpt(0, known.n_rows).blocks(progress))
        # A first batch that is refused should cost no writer its folder.
        first = next(blocks)
        as_type(bits.as_rows(first.rows, to.header.metric), to.header.described.dtype)
        fitted(first.table, to.header.described.schema)
        index = stack.enter_context(to.open())
        try:
            for block in chain([first], blocks):
                columns = {n: block.table[n] for n in known.schema.names} if known.schema else {}
                index.upsert(block.rows, columns.pop(ID, None), columns or None)
                progress.progress(done := done + len(block), known.n_rows)
        except BaseException:
            if done:
                warnings.warn(f"The first {done} rows of {rows.url} were written.", stacklevel=1)
            raise
        return index.version


def ids_to_delete(
    rows: Header, given: Sequence[str], path: str | None, id_column: str | None
) -> list[Any] | None:
    """In the kind that the index has. None if neither `given` nor `path` names any."""
    if not given and path is None:
        return None
    texts = [*given]
    if path == "-" or (path and id_column is None and path.lower().endswith(".txt")):
        texts += _lines(path)
    elif path is not None:
        texts += sources.ids_in(path, id_column, rows)
    schema = rows.described.schema
    if schema is not None and ID in schema.names and schema.field(ID).type == pa.large_string():
        return [*dict.fromkeys(texts)]
    for odd in (text for text in texts if not re.fullmatch(rf"\s*{INTEGER}\s*", text)):
        raise ValueError(f"The index's ids are integers, unlike {odd[:40]!r}.")
    return [*dict.fromkeys(map(int, texts))]


def _lines(path: str) -> list[str]:
    data = sys.stdin.buffer.read() if path == "-" else Folder(absolute(path)).read("")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save the file as UTF-8.") from None
    return [line for line in re.split("[\r\n]+", text) if line.strip()]
