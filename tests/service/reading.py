"""What the command reads from data files, without saving it."""

from mgknn.cli import sources
from mgknn.inputs.dataset import TARGET
from mgknn.search.monitor import Monitor


def read(path, id_column=None, columns=(), header=None, span=None):
    """The rows and the ids, as lists."""
    table = sources.data(str(path), columns, id_column, header)
    block = table.contents(sources.EUCLIDEAN).read(*(span or (0, table.n_rows)), Monitor())
    ids = table.layout.ids
    return block.rows.tolist(), ids and ids.decode(block.payload[TARGET]).tolist()
