"""Reading what a test has set up: data files as the command does, and a bucket."""

import fsspec

from mgknn.cli import sources
from mgknn.search.monitor import Monitor
from mgknn.storage.folder import Folder


def read(path, id_column=None, columns=(), header=None, span=None):
    """The rows and the ids, as lists."""
    table = sources.data(str(path), columns, id_column, header)
    block = table.contents(sources.EUCLIDEAN).read(*(span or (0, table.n_rows)), Monitor())
    return block.rows.tolist(), None if block.table is None else block.table["id"].to_pylist()


def at_hand(s3):
    """A copy in memory of the bucket's folder "index", which is read with no slow request."""
    memory = fsspec.filesystem("memory")
    if memory.exists("/copy"):
        memory.rm("/copy", recursive=True)
    memory.pipe({f"/copy/{key}": data for key, data in s3.objects().items()})
    return Folder("memory://copy/index")
