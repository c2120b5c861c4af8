"""HDF5 files, through h5py."""

from __future__ import annotations

import os
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from mgknn.arrays import Array
from mgknn.errors import Refusal
from mgknn.storage.folder import Folder
from mgknn.storage.readers.arrays import Arrays
from mgknn.storage.readers.table import check_installed, reading

T = TypeVar("T")


def _using(url: str, use: Callable[[Any], T]) -> T:
    """No object of h5py's outlives this, even in a traceback.

    To free one takes the lock that h5py holds while it reads. Left to the collector, that could
    fall to the thread that fetches from the store, and the two would wait for each other.
    """
    check_installed("h5py", "hdf5", url)
    import h5py

    def run(file: Any) -> T:
        with h5py.File(file, "r") as root:
            return use(root)

    with reading(url), Folder(url).open() as file:
        try:
            return run(file)
        except BaseException as error:
            link: BaseException | None = error
            while link:
                traceback.clear_frames(link.__traceback__)
                link = link.__context__
            raise


@dataclass(frozen=True)
class _Dataset:
    url: str
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk_rows: int

    def slices(self, spans: Sequence[range]) -> Iterator[Array]:
        return (_using(self.url, partial(self._slice, span)) for span in spans)

    def _slice(self, span: range, root: Any) -> Array:
        if (dataset := root[self.name]).shape != self.shape:
            raise Refusal(f"{self.url} has changed since it was opened.")
        return dataset[span.start : span.stop]


def open_hdf5(url: str) -> Arrays:
    arrays, start = _using(url, lambda root: (_survey(url, root), root.userblock_size))
    with reading(url), Folder(url).open() as file:
        file.seek(start)
        end = _end_address(file.read(128))
        extra = file.seek(0, os.SEEK_END) - end
    if extra > 0:
        warnings.warn(
            f"{url} has {extra:,} bytes after its end, which are not read. HDF5 files cannot be "
            "joined end to end: give their folder or a glob.",
            stacklevel=1,
        )
    return arrays


def _end_address(superblock: bytes) -> int:
    """h5py does not tell it. It is the third address in every version of the superblock."""
    size_at, first = {0: (13, 24), 1: (13, 28)}.get(superblock[8], (9, 12))
    size = superblock[size_at]
    return int.from_bytes(superblock[first + 2 * size :][:size], "little")


def _survey(url: str, root: Any) -> Arrays:
    import h5py

    arrays, others = {}, {}
    names: list[str] = []
    root.visit(names.append)
    for name in names:
        if not isinstance(dataset := root[name], h5py.Dataset) or not dataset.shape:
            continue
        is_text = h5py.check_string_dtype(dataset.dtype)
        if dataset.is_virtual or dataset.external:  # A missing one would be read as zeros.
            others[name] = "references to other files"
        elif dataset.dtype.hasobject and not is_text:
            others[name] = "values of varying length"
        else:
            dtype = np.dtype(bytes if is_text else dataset.dtype.str)
            arrays[name] = _Dataset(url, name, dataset.shape, dtype, (dataset.chunks or [1])[0])
            if dataset.size and dataset.id.get_space_status() != h5py.h5d.SPACE_STATUS_ALLOCATED:
                warnings.warn(
                    f"Part of {name!r} in {url} was never written, and is read as "
                    f"{dataset.fillvalue}.",
                    stacklevel=1,
                )
    return Arrays(url, arrays, others=others)
