"""What can be asked of an index's writer. These are values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mgknn import arrow
from mgknn.filters.tree import Filter
from mgknn.search.block import Block
from mgknn.storage.versions import new_name


class Receipt(NamedTuple):
    """What a write came to."""

    serial: int
    #: The position of its first new row.
    first: int
    #: The rows that it wrote, or else those that it deleted.
    n_rows: int


@dataclass(frozen=True, kw_only=True)
class Write:
    #: The same for each attempt, so that it is applied once.
    token: str = field(default_factory=new_name)
    #: For a write that may be sent again: a serial from before it was first sent.
    after: int | None = None


@dataclass(frozen=True)
class Upsert(Write):
    """Rows on the host, of the index's type, that nobody will change. Their ids are distinct."""

    block: Block


@dataclass(frozen=True)
class Adopt(Write):
    """As `Upsert`, of rows that have already been put where they will be searched."""

    #: ``take(host, segment, draft, monitor)`` gives what keeps them alive, and their files.
    take: Callable[..., tuple[Any, Any]]
    n_rows: int
    nbytes: int
    schema: Any


@dataclass(frozen=True)
class Delete(Write):
    where: Filter


@dataclass(frozen=True)
class Update(Write):
    """The rows that pass are written again, with the attributes that `change` makes of theirs."""

    where: Filter
    change: Callable[[arrow.Table], arrow.Table]
