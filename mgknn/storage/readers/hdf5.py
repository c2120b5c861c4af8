"""HDF5 files, through h5py."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from mgknn.arrays import Array
from mgknn.errors import Refusal
from mgknn.storage.folder import Folder
from mgknn.storage.readers.arrays import Arrays
from mgknn.storage.readers.table import check_installed, reading


@contextmanager
def _opened(url: str) -> Iterator[Any]:
    check_installed("h5py", "hdf5", url)
    import h5py

    with reading(url), Folder(url).open() as file, h5py.File(file, "r") as root:
        yield root


@dataclass(frozen=True)
class _Dataset:
    url: str
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk_rows: int

    def slices(self, spans: Sequence[range]) -> Iterator[Array]:
        with _opened(self.url) as root:
            if (dataset := root[self.name]).shape != self.shape:
                raise Refusal(f"{self.url} has changed since it was opened.")
            for span in spans:
                yield dataset[span.start : span.stop]


def open_hdf5(url: str) -> Arrays:
    arrays, others = {}, {}
    with _opened(url) as root:
        import h5py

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
                if (
                    dataset.size
                    and dataset.id.get_space_status() != h5py.h5d.SPACE_STATUS_ALLOCATED
                ):
                    warnings.warn(
                        f"Part of {name!r} in {url} was never written, and is read as "
                        f"{dataset.fillvalue}.",
                        stacklevel=1,
                    )
    return Arrays(url, arrays, others=others)
