"""Which columns and bytes are taken, where a file allows more than one reading."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.service.reading import read

pytestmark = pytest.mark.usefixtures("cli")
ROWS = [[1.0, 3.0], [2.0, 4.0]]


def table(name, **columns):
    pq.write_table(pa.table(columns), name)
    return name


def found(cli, index, **columns):
    cli(f"search {index} {table('q.parquet', **columns)} -k 1 -o r.npz --device cpu")
    with np.load("r.npz") as result:
        assert result["distances"].tolist() == [[0]]
        return result["query_ids"].tolist() if "query_ids" in result else None


def test_one_column_does_not_stand_for_two_names(cli):
    rows = table("x.parquet", a=[1.0, 2.0], A=[3.0, 4.0])
    found(cli, rows, A=[3.0], a=[1.0])
    found(cli, rows, a=[9.0], v=ROWS[:1])
    queries = table("q.parquet", a=[1.0], z=[3.0])
    assert "no column named 'A'" in cli(f"search {rows} {queries} -k 1 -o r.npz", code=2)


def test_a_remembered_name_counts_only_where_the_column_fits(cli):
    cli(f"build {table('x.parquet', id=[5, 6], v=ROWS)} index --id-column id")
    assert found(cli, "index", ID=[7], v=ROWS[:1]) == [7]
    assert found(cli, "index", ID=[0.5], v=ROWS[:1]) is None
    assert found(cli, "index", ID=[1], b=[3]) is None
    assert found(cli, "index", v=[["text"]], w=ROWS[:1]) is None


def test_plain_lists_go_before_others_with_a_warning():
    for other in pa.array([[1], [2]], pa.list_view(pa.int8())), [[[1]], [[2]]]:
        for rows in ROWS, np.array(ROWS, int).tolist():
            with pytest.warns(UserWarning, match="unless 'v' is right"):
                assert read(table("x.parquet", other=other, v=rows))[0] == ROWS


def test_parquet_may_have_any_name():
    for suffix in "txt", "csv", "json", "arrow", "h5", "bin":
        assert read(table(f"x.{suffix}", v=ROWS))[0] == ROWS
    Path("x.csv").write_text("PAR1,PAR2\n1,3\n2,4\n")
    assert read("x.csv")[0] == ROWS


def test_bytes_after_an_array_are_refused_only_if_they_could_be_rows():
    np.save("x.npy", ROWS)
    whole = Path("x.npy").read_bytes()
    Path("x.npy").write_bytes(whole + b"note")
    with pytest.warns(UserWarning, match="last 4 bytes"):
        assert read("x.npy")[0] == ROWS
    for extra in bytes(16), bytes(17), whole[:3]:
        Path("x.npy").write_bytes(whole + extra)
        with pytest.raises(ValueError, match=f"{len(extra)} bytes more"):
            read("x.npy")
