"""Whose turn it is to change a folder: whoever made the highest file in ``epochs/``."""

from __future__ import annotations

import json
import re
import uuid
from dataclasses import dataclass

from mgknn.errors import Refusal
from mgknn.storage.filesystems import Missing
from mgknn.storage.folder import Folder

EPOCHS = "epochs"
_NUMBER = re.compile("[0-9]{12}")


class Ousted(Refusal):
    """Someone else has taken the folder, so this writer can never commit again."""


def ousted(folder: Folder) -> Ousted:
    return Ousted(
        f"Another writer, save or build has taken {folder.url}, or the folder is gone or is not "
        "shared with this process, so this index takes no more writes. Write through whoever has "
        "the folder now, or load it again with writable=True."
    )


def _path(number: int) -> str:
    return f"{EPOCHS}/{number:012}"


def _read(folder: Folder, number: int) -> bytes | None:
    try:
        return folder.read(_path(number))
    except Missing:
        return None


def _owner(folder: Folder, number: int) -> object:
    try:
        return json.loads(_read(folder, number) or b"")["owner"]
    except (ValueError, TypeError, LookupError):
        return None


def _highest(folder: Folder) -> int:
    return max(map(int, filter(_NUMBER.fullmatch, folder.listing(EPOCHS))), default=0)


def latest_owner(folder: Folder) -> object:
    return _owner(folder, _highest(folder))


def are_ours(folder: Folder) -> bool:
    """Whether the subfolder holds nothing else. Training runs keep epochs too."""
    try:
        return all(_NUMBER.fullmatch(name) or name[0] == "." for name in folder.listing(EPOCHS))
    except NotADirectoryError:
        return False


@dataclass(frozen=True)
class Epoch:
    folder: Folder
    number: int
    #: Its file's. No other epoch has the same, even if the folder was deleted and made again.
    content: bytes

    @classmethod
    def take(cls, folder: Folder, owner: str, resuming: bool = False) -> Epoch:
        """The next. If `resuming`, only from the same `owner`."""
        content = json.dumps({"owner": owner, "nonce": uuid.uuid4().hex}).encode()
        folder.make(EPOCHS)
        number = _highest(folder)
        while True:
            if resuming and number and _owner(folder, number) != owner:
                raise ousted(folder)
            epoch = cls(folder, number := number + 1, content)
            # A request that was sent twice finds its own file.
            if epoch._claim() or _read(folder, number) == content:
                return epoch

    def _claim(self) -> bool:
        scratch = f"{EPOCHS}/.{uuid.uuid4().hex}"
        return self.folder.write_new(_path(self.number), self.content, scratch, whole=False)

    def check_exclusive(self) -> None:
        """Some stores ignore the condition on a put, and would let two writers commit."""
        if not self.folder.is_local and self._claim():
            raise OSError(
                f"{self.folder.url} cannot be opened for writing, as its store does not honour "
                "conditional puts. Keep the index on a disk or in another store."
            )

    def is_latest(self) -> bool:
        mine = _read(self.folder, self.number) == self.content
        return mine and _read(self.folder, self.number + 1) is None

    def check(self) -> None:
        if not self.is_latest():
            raise ousted(self.folder)
