"""What the command reads from data files, without saving it."""

from mgknn.cli import sources
from mgknn.search.monitor import Monitor


def read(path, id_column=None, columns=(), header=None, span=None):
    """The rows and the ids, as lists."""
    table = sources.data(str(path), columns, id_column, header)
    block = table.contents(sources.EUCLIDEAN).read(*(span or (0, table.n_rows)), Monitor())
    return block.rows.tolist(), None if block.table is None else block.table["id"].to_pylist()
