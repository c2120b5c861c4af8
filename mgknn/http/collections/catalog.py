"""The record of a folder's collections and aliases, which several processes may change.

Each change creates the next numbered file, as only one of them can.
"""

from __future__ import annotations

import re
import uuid
from collections.abc import Callable
from contextlib import suppress

import msgspec

from mgknn.http import limits, models
from mgknn.http.limits import Rejection
from mgknn.storage.filesystems import Missing
from mgknn.storage.folder import Folder

_CATALOG, _FILE = "catalog", re.compile(r"([0-9]{12})\.json")
#: So many files stay, so that a number is not free again while someone may still try for it.
KEPT = 64


def is_name(name: str) -> bool:
    return bool(name.strip() and name.isprintable() and re.fullmatch(r'[^<>:"/\\|?*]{1,255}', name))


def not_found(name: str) -> Rejection:
    return Rejection(f"Not found: there is no collection or alias {name[:255]!r}.", 404)


class Record(msgspec.Struct, frozen=True):
    """A collection. Its name is never part of a path."""

    name: str
    #: Differs each time that a collection is created.
    token: str
    vector: str

    @property
    def place(self) -> str:
        if not re.fullmatch("[0-9a-f]{32}", self.token):
            raise OSError(f"The catalog's record of {self.name!r} is damaged.")
        return f"collections/{self.token}"


class Catalog(msgspec.Struct):
    number: int = 0
    collections: dict[str, Record] = {}
    aliases: dict[str, str] = {}
    #: Deleted collections whose files may still be there.
    dropped: list[Record] = []

    def check_free(self, name: str, *, for_alias: bool = False) -> None:
        if not is_name(name):
            raise Rejection('A name has 1 to 255 printable characters, and none of <>:"/\\|?*.')
        if name in self.collections or (name in self.aliases and not for_alias):
            raise Rejection(f"A collection or alias {name!r} already exists.", 409)
        taken = len(self.collections) + len(self.aliases) + (name not in self.aliases)
        limits.check(taken, limits.NAMES, "collections and aliases")

    def add(self, record: Record) -> None:
        self.check_free(record.name)
        self.collections[record.name] = record

    def drop(self, name: str) -> None:
        if record := self.collections.pop(name, None):
            self.dropped.append(record)
            self.aliases = {alias: to for alias, to in self.aliases.items() if to != name}

    def apply(self, action: models.AliasAction, published: list[str]) -> None:
        if action.create_alias:
            alias, target = action.create_alias.alias_name, action.create_alias.collection_name
            if target not in self.collections and target not in published:
                raise not_found(target)
        elif action.rename_alias:
            alias, old = action.rename_alias.new_alias_name, action.rename_alias.old_alias_name
            if old not in self.aliases:
                raise not_found(old)
            target = self.aliases.pop(old)
        else:
            self.aliases.pop(action.delete_alias.alias_name, None) if action.delete_alias else None
            return
        self.check_free(alias, for_alias=True)
        if alias in published:
            raise Rejection(f"A published index {alias!r} already exists.", 409)
        self.aliases[alias] = target


def _numbers(folder: Folder) -> list[int]:
    return [int(found[1]) for found in map(_FILE.fullmatch, folder.listing(_CATALOG)) if found]


def _file(number: int) -> str:
    return f"{_CATALOG}/{number:012}.json"


def read(folder: Folder, known: Catalog | None = None) -> Catalog:
    known = known or Catalog()
    while (last := max(_numbers(folder), default=0)) > known.number:
        try:
            with suppress(Missing):
                return msgspec.json.decode(folder.read(_file(last)), type=Catalog)
        except msgspec.DecodeError as error:
            raise OSError(f"{folder.show(_file(last))} is damaged: {error}") from None
    if last < known.number:
        raise OSError(f"{folder.show(_file(known.number))} has vanished. Is its disk mounted?")
    return known


def change(folder: Folder, edit: Callable[[Catalog], None]) -> None:
    """`edit` is called again whenever another process came first."""
    folder.make(_CATALOG)
    while True:
        before = msgspec.json.encode(catalog := read(folder))
        edit(catalog)
        if msgspec.json.encode(catalog) == before:
            return
        catalog.number += 1
        data, scratch = msgspec.json.encode(catalog), f"{_CATALOG}/{uuid.uuid4().hex}.part"
        name = _file(catalog.number)
        # A store's client may have sent it twice, and been refused the second time.
        if folder.write_new(name, data, scratch) or _holds(folder, name, data):
            break
    numbers = _numbers(folder)
    if max(numbers) >= catalog.number + KEPT:
        raise OSError("Too many other changes overtook this one. See whether it was made.")
    for number in numbers:
        if number <= catalog.number - KEPT:
            folder.remove(_file(number))


def _holds(folder: Folder, name: str, data: bytes) -> bool:
    with suppress(Missing):
        return folder.read(name) == data
    return False
