"""The command on an index that changes: attributes, filters, upserts and deletes."""

import datetime as dt
import json
import os
from decimal import Decimal
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import mgknn
from mgknn import progress
from mgknn.cli import conditions, main, sources
from mgknn.filters import where
from mgknn.inputs.dataset import Description
from mgknn.search.monitor import Monitor
from mgknn.storage import contents
from tests.oracle import assert_exact

SHOP = "sku,x,y,price,zip\na,0,0,5,01067\n7,1,0,25,10115\nc,2,0,,10115\nd,3,0,9.5,x\n"


def attributes_of(path, *names):
    table = sources.data(path, (), None, None, names)
    block = table.contents(sources.EUCLIDEAN).read(0, table.n_rows, Monitor())
    assert block.table.schema == table.layout.schema
    return block.table, table.layout.width


def held(index="index"):
    """By id, a row's first value and its attributes."""
    with mgknn.load(index) as loaded:
        ids = loaded.search([[0, 0]], loaded.count(), return_ids=True)[2][0].tolist()
        rows = loaded.get(ids).drop_columns("position").to_pylist()
    return {row.pop("id"): (row.pop("vector")[0], *row.values()) for row in rows}


@pytest.fixture
def shop(cli):
    Path("shop.csv").write_text(SHOP)
    np.save("q.npy", [[0.0, 0.0]])
    said = cli("build shop.csv index --id-column sku --attribute price --attribute ZIP")
    assert "from 'x', 'y', with 'price' (double), 'zip' (large_string), to" in said


@pytest.mark.parametrize("name", ["x.parquet", "x.feather", "x.jsonl", "x.csv", "x.npz"])
def test_attributes_come_from_every_kind_of_table(cli, monkeypatch, name):
    monkeypatch.setattr(contents, "STEP_BYTES", 1000)
    # The last row alone shows that the prices are no integers.
    given = {"n": [*range(2**60, 2**60 + 60)], "price": [*range(59), 0.1], "ok": [True, False] * 30}
    given["tag"], v = ["é", "a,b"] * 30, [[float(n), 0.0] for n in range(60)]
    rows = [
        dict(zip([*given, "v"], row, strict=True)) for row in zip(*given.values(), v, strict=True)
    ]
    {
        "x.parquet": lambda: pd.DataFrame(rows).astype({"tag": "category"}).to_parquet(name),
        "x.feather": lambda: pd.DataFrame(rows).to_feather(name, chunksize=7),
        "x.jsonl": lambda: Path(name).write_text("\n".join(map(json.dumps, rows))),
        "x.csv": lambda: pd.DataFrame(rows, dtype=object).to_csv(name),
        "x.npz": lambda: np.savez(name, v=v, **given),
    }[name]()
    table, width = attributes_of(name, *given)
    assert (table.to_pydict(), width) == (given, 2)
    assert table.schema.types == [pa.int64(), pa.float64(), pa.bool_(), pa.large_string()]


def test_what_text_is_read_as(cli):
    noon, day = dt.datetime(2026, 1, 2, 12), dt.date(2026, 1, 2)
    cases = {
        "TRUE|| false": [True, None, False],
        "1|+2|-3": [1, 2, -3],
        f"1||{2**63}": [1, None, 2**63],
        f"{2**64}|1|2": [str(2**64), "1", "2"],
        "007|1|2": ["007", "1", "2"],
        "0x1|1|2": ["0x1", "1", "2"],
        "1|2,5|NaN": [1.0, 2.5, None],
        "1.000|1|2": ["1.000", "1", "2"],
        "2026-01-02||": [day, None, None],
        "2026-01-02 12:00||2026-01-02": [noon, None, noon.replace(hour=0)],
        "2026-01-02T13:00:00+01:00||": [noon.replace(tzinfo=dt.UTC), None, None],
        "12:00||12:00:00.5": [noon.time(), None, dt.time(12, 0, 0, 500_000)],
        "01/02/2026|2026-02-30|": ["01/02/2026", "2026-02-30", None],
        "||": [None] * 3,
    }
    names = [f"c{n}" for n in range(len(cases))]
    rows = [names, *zip(*(case.split("|") for case in cases), strict=True)]
    lines = (";".join([*row, "0,5" if n else "x"]) for n, row in enumerate(rows))
    Path("x.csv").write_text("\n".join(lines))
    found = attributes_of("x.csv", *names)[0].to_pydict().values()
    assert repr([[str(v) if hasattr(v, "tzinfo") else v for v in c] for c in found]) == repr(
        [[str(v) if hasattr(v, "tzinfo") else v for v in c] for c in cases.values()]
    )


def test_one_type_serves_every_file(cli):
    Path("parts").mkdir()
    for number, price in enumerate(["", "1", "n/a"]):
        Path(f"parts/{number}.csv").write_text(f"x,price\n0.5,{price}\n")
    with pytest.warns(UserWarning, match=r"as text, because line 2 of .*2\.csv has 'n/a'"):
        assert attributes_of("parts", "price")[0]["price"].to_pylist() == [None, "1", "n/a"]
    Path("x.jsonl").write_text('{"a": 1}\n' * 60 + '{"a": 2, "tags": ["x"]}')
    assert attributes_of("x.jsonl", "tags")[0]["tags"].to_pylist() == [None] * 60 + [["x"]]
    pq.write_table(pa.table({"a": [1.0], "price": [Decimal("19.99")], "b": [b""]}), "x.parquet")
    assert "holds binary" in cli("build x.parquet i --attribute price --attribute b", code=2)
    pq.write_table(pq.read_table("x.parquet").drop_columns("b"), "x.parquet")
    assert attributes_of("x.parquet", "price")[0]["price"].to_pylist() == [19.99]
    Path("mixed.jsonl").write_text('{"a": 1, "b": 1}\n{"a": 1, "b": "1"}')
    assert "Line 2 of" in cli("build mixed.jsonl i --attribute b", code=2)
    assert "no column named 'tag'" in cli("build x.jsonl i --column a --attribute tag", code=2)


def test_conditions_are_data():
    text = pa.large_string()
    schema = pa.schema({"n": pa.int64(), "a b": text, "ok": pa.bool_(), "day": pa.date32()})
    known = Description((3,), 1, np.dtype("f4"), None, schema=schema)
    for written, meant in {
        "n<2.5": ("n", "<", 2.5),
        f"n = {2**62 + 1}": ("n", "==", 2**62 + 1),
        " n NOT  IN (1, null,) ": ("n", "not in", [1, None]),
        "n in []": ("n", "in", []),
        "a b == 007": ("a b", "==", "007"),
        """"a b" in ["null", 'x, y', true, "\\u00e9"]""": (
            "a b",
            "in",
            ["null", "x, y", "true", "é"],
        ),
        "ok != True": ("ok", "!=", True),
        "day >= 2026-01-02": ("day", ">=", dt.date(2026, 1, 2)),
        '[["id", "==", 2]]': ("id", "==", 2),
    }.items():
        assert conditions.parse([written], known) == where.parse([meant], schema, 3), written
    for written in (
        "",
        "[]",
        "[" * 9999,
        "n < 1 and n > 2",
        "a b != x or y",
        "n == exit(1)",
        "n in [1 2]",
    ):
        with pytest.raises(ValueError, match="is no condition"):
            conditions.parse([written], known)


@pytest.mark.parametrize("remote", [False, True])
def test_filtered_searches_are_exact(cli, request, data, small_files, remote):
    (X, Q), ids = data, np.arange(300) * 3
    cluster = remote and request.getfixturevalue("client").scheduler.address
    for name, rows in ("x", X), ("q", Q):
        table = {"key": ids[: len(rows)], "n": np.arange(len(rows)), "v": list(rows)}
        pq.write_table(pa.table(table), f"{name}.parquet")
    place = f"--scheduler {cluster}" * remote
    cli(f"build x.parquet index --id-column key --attribute n {place}")
    cli(f"delete index --where 'n < 100' --where 'n != 7' {place}")
    options = f"--where 'n < 290' --device cpu {place}"
    few = """--where '[[["n", "==", 7]], [["id", "in", [3, 600]]]]'"""
    with dask.config.set({"mgknn.shard-size": "2kB"}):
        assert "up to 10" in cli(f"search index q.parquet -o many.npz {options}")
        for result in "few.npz", "few.parquet":
            cli(f"search index q.parquet -k 4 -o {result} {options} {few}")
        cli(f"search x.parquet q.parquet -o none.csv --attribute n {options} --where 'n < 0'")
    live = np.array([7, *range(100, 290)])
    with np.load("many.npz") as found:
        assert_exact(X[live], Q, 10, (found["distances"], live.searchsorted(found["positions"])))
        assert (found["ids"] == ids[found["positions"]]).all()
    with np.load("few.npz") as found:
        assert np.sort(found["ids"]).tolist() == [[-1, -1, 21, 600]] * 20
        assert (found["positions"][:, 2:] == -1).all()
        assert np.isposinf(found["distances"][:, 2:]).all()
        table = pq.read_table("few.parquet").to_pydict()
        assert (table["id"], table["rank"]) == (found["ids"][:, :2].ravel().tolist(), [0, 1] * 20)
    assert Path("none.csv").read_text() == '"query","rank","position","distance"\n'


def test_a_folder_is_kept_current(cli, shop):
    # As text, because the index has these columns as text.
    Path("new.csv").write_text("ZIP,y,x,SKU,stock\n20095,0,5,7,1\n20095,0,6,8,\n")
    assert "Wrote 2 rows" in cli("upsert new.csv index --attribute stock")
    assert held() == {
        "a": (0, 5, "01067", None),
        "c": (2, None, "10115", None),
        "d": (3, 9.5, "x", None),
        "7": (5, None, "20095", 1),
        "8": (6, None, "20095", None),
    }
    Path("ids.txt").write_bytes("\ufeffa\r\n\r\nunknown\r\n".encode())
    with pytest.raises(UserWarning, match="No row had 1 of the 3 ids"):
        cli("delete index --ids-from ids.txt --id d")
    assert "Deleted 1 row from" in cli("delete index --ids-from new.csv --where 'stock == null'")
    assert [*held()] == ["c", "7"]
    facts = json.loads(cli("info index --json"))
    assert [facts[key] for key in ("rows", "version", "ids")] == [2, 3, "text"]
    assert "'price' (double), 'zip' (large_string), 'stock' (int64)\n" in cli("info index")
    cli("search index q.npy -o found.npz -k 3")
    with np.load("found.npz") as found:
        assert (found["ids"].tolist(), found["positions"].tolist()) == (
            [["c", "7", ""]],
            [[2, 4, -1]],
        )
    assert not CliRunner().invoke(main, "delete index --ids-from -", "c\n7\n").exit_code
    cli("search index q.npy -o found.parquet")
    assert not len(pq.read_table("found.parquet"))


def test_a_wrong_write_does_not_oust_the_writer(cli, shop):
    for name, text in {
        "twice": "sku,x,y\nn,1,1\nn,2,2",
        "nameless": "x,y\n1,1",
        "narrow": "sku,x\nn,1",
    }.items():
        Path(f"{name}.csv").write_text(text)
    pq.write_table(pa.table({"sku": [1], "x": [1.0], "y": [1.0]}), "numbered.parquet")
    pq.write_table(pa.table({"sku": ["n"], "v": [[1.0]], "vector": [1]}), "short.parquet")
    cli("build q.npy plain")
    with mgknn.load("index", writable=True) as writer:
        for line, cause in {
            "upsert twice.csv index": "1 id is on more than one row: 'n'. Keep one",
            "upsert nameless.csv index": "has no column 'sku'",
            "upsert narrow.csv index": "no column named 'y'",
            "upsert short.parquet index": "have 1 values each",
            "upsert numbered.parquet index": "The ids have the type large_string",
            "upsert shop.csv index --attribute x": "'x' holds the ids or vectors",
            "upsert short.parquet index --attribute vector": "No attribute can be named",
            "upsert shop.csv": "either the folder INDEX or --name",
            "upsert shop.csv absent": "No saved index",
            "delete index": "Say which rows",
            "delete index --where []": "is no condition",
            "delete index --where 'cost < 1'": "'cost', which the index lacks",
            "delete index --where 'price < cheap'": "cannot be compared",
            "delete index --where 'zip < 20'": "holds text, in which 100 comes before 20",
            "delete index --ids-from nameless.csv": "no column named 'sku'",
            "delete plain --id a": "ids are integers, unlike 'a'",
            "delete plain --id 007": "ids are integers, unlike '007'",
            "info index --name a": "either the folder",
            "search index -o found.npz": "DATA_OR_INDEX and QUERIES",
        }.items():
            assert cause in cli(line, code=2), line
        assert writer.delete(["a"]) == writer.version == 1


def test_json_lines_bring_dates_as_text(cli):
    Path("x.csv").write_text("id,x,y,day,at\n1,0,0,2020-01-01,2020-01-01T08:00Z\n")
    cli("build x.csv index --id-column id --attribute day --attribute at")
    rows = [{"id": 2, "x": 1, "y": 0, "day": "2020-01-02", "at": "2020-01-02T09:00:00+01:00"}]
    rows.append({"id": 3, "x": 2, "y": 0, "day": None, "at": None})
    Path("new.jsonl").write_text("\n".join(map(json.dumps, rows)))
    cli("upsert new.jsonl index")
    eight = dt.datetime(2020, 1, 2, 8, tzinfo=dt.UTC)
    assert [held()[key] for key in (2, 3)] == [(1, eight.date(), eight), (2, None, None)]
    Path("new.jsonl").write_text(json.dumps(rows[0] | {"day": "soon"}))
    assert "'day'" in cli("upsert new.jsonl index", code=2)


def test_an_integer_beside_fractions_is_not_rounded(cli):
    Path("x.csv").write_text(f"x,n\n0,{2**53 + 1}\n1,0.5\n")
    with pytest.warns(UserWarning, match="'n' is read as text, because line 3"):
        table, _ = attributes_of("x.csv", "n")
    assert table["n"].to_pylist() == [str(2**53 + 1), "0.5"]


def test_gaps_in_files_are_taken_only_by_the_metric_for_them(cli):
    Path("x.csv").write_text("a,b\n0,0\n,4\n9,nan\n")
    np.save("new.npy", [[np.nan, 1.0]])
    np.save("q.npy", [[np.nan, 3.0]])
    np.save("far.npy", [[np.nan, np.inf]])
    assert "line 3" in cli("build x.csv index", code=2).lower()
    cli("build x.csv index --metric nan_euclidean")
    cli("upsert new.npy index")
    cli("search index q.npy -k 4 -o found.npz")
    found = np.load("found.npz")
    assert found["positions"].tolist() == [[1, 3, 0, 2]]
    np.testing.assert_allclose(found["distances"], np.array([[1, 2, 3, np.nan]]) * 2**0.5)
    assert "has inf in column 1" in cli("search index far.npy -o other.npz -k 1", code=2)


@pytest.mark.filterwarnings("default:The first")
def test_an_upsert_that_fails_says_how_far_it_got(cli, monkeypatch):
    np.save("x.npy", np.zeros((1, 2)))
    np.save("new.npy", [[1, 0], [2, 0], [3, 0], [np.nan, 0]])
    cli("build x.npy index")
    monkeypatch.setattr(contents, "STEP_BYTES", 32)
    result = CliRunner().invoke(main, "upsert new.npy index")
    assert (result.exit_code, "The first 2 rows" in result.stderr) == (2, True)
    assert held() == {0: (0,), 1: (1,), 2: (2,)}


def test_a_search_shows_progress_and_starts_again_if_its_files_go(cli, shop, monkeypatch):
    usual = contents.Contents.read

    def overtaken(*arguments):
        monkeypatch.setattr(contents.Contents, "read", usual)
        mgknn.Index.build([[9.0, 0.0]], ids=["new"]).save("index")
        return usual(*arguments)

    monkeypatch.setattr(contents.Contents, "read", overtaken)
    monkeypatch.setattr(progress, "DELAY", 0)
    monkeypatch.setattr(progress, "_wanted", lambda: True)
    assert "mgknn search (0 s)" in cli("search index q.npy -k 1 -o found.csv")
    assert '"new"' in Path("found.csv").read_text()


def test_a_published_index_is_kept_current(cli, shop, client, caplog):
    caplog.set_level("INFO", "mgknn")
    Path("new.csv").write_text("sku,x,y,price\ne,0.5,0,1\n")
    with dask.config.set({"scheduler-address": client.scheduler.address}):
        cli("serve index --name shop --writable")
        assert "now at version 1" in cli("upsert new.csv --name shop")
        assert "Deleted 1 row" in cli("delete --name shop --id a")
        cli("search q.npy --name shop --where 'price < 20' -o found.parquet")
        assert pq.read_table("found.parquet")["id"].to_pylist() == ["e", "d"]
        named, saved = (json.loads(cli(f"info {each} --json")) for each in ("--name shop", "index"))
        shared = named.keys() & saved.keys() - {"deleted"}
        assert {key: named[key] for key in shared} == {key: saved[key] for key in shared}
        assert (named["dtype"], named["sparse"]) == (saved["dtype"], False)
        assert (named["writable"], named["rows"], named["version"]) == (True, 4, 2)
        *_, version, _, written, folder = cli("status").splitlines()[2].split()
        assert (version, folder) == ("2", os.path.abspath("index"))
        assert dt.datetime.fromisoformat(written).timestamp() == int(named["written"])
        assert "takes no writes without --writable" in cli("serve index --name shop")
        assert "writable" in cli("delete --name shop --id d", code=2)
        cli("unpublish shop")
        for line in "unpublish shop", "info --name shop", "search q.npy --name shop -o found.npz":
            assert "'shop'" in cli(line, code=2)
    assert [*held()] == ["e", "7", "c", "d"]
    with mgknn.load("index", writable=True, device="cpu") as index:
        index.delete(["d"])
        index.compact()
    for line in f"serving {os.path.abspath('index')} as 'shop'", "unpublished 'shop'", "compacted":
        assert f"mgknn: {line}" in caplog.text


def test_info_says_that_rows_are_sparse(cli):
    with mgknn.Index.create(5, sparse=True, path="index", device="cpu"):
        assert "sparse      yes" in cli("info index").splitlines()


def test_an_index_of_boolean_rows_has_its_users_width(cli):
    X = np.random.default_rng(0).random((30, 13)) < 0.5
    np.save("rows.npy", X[:20])
    assert "13 uint8 to" in cli("build rows.npy other")
    assert "13 bool to" in cli("build rows.npy index --metric hamming")
    np.save("more.npy", X[20:])
    np.save("q.npy", X * np.r_[0.5, np.ones(12)])
    cli("upsert more.npy index")
    assert {"width       13", "dtype       bool"} <= {*cli("info index").splitlines()}
    cli("search index q.npy -k 3 --metric hamming -o found.npz")
    found = np.load("found.npz")
    assert_exact(X, np.load("q.npy"), 3, (found["distances"], found["positions"]), "hamming")
    pq.write_table(pa.table({f"c{i}": column for i, column in enumerate(X.T)}), "all.parquet")
    cli("search all.parquet q.npy -k 3 --metric hamming -o again.npz")
    np.testing.assert_equal({**np.load("again.npz")}, {**found})


@pytest.mark.filterwarnings("default:.* is read as floats")
def test_hamming_tells_large_integers_in_files_apart(cli):
    np.save("a.npy", [[2**53]])
    np.save("b.npy", [[2**53 + 1]])
    assert "1 float64 to" in cli("build a.npy other")
    assert "1 int64 to" in cli("build a.npy index --metric hamming")
    cli("upsert b.npy index")
    cli("search index b.npy -k 2 -o found.npz")
    with np.load("found.npz") as found:
        assert (found["positions"].tolist(), found["distances"].tolist()) == ([[1, 0]], [[0, 1]])
    Path("b.csv").write_text(f"{2**53 + 1}\n")
    assert "is read as floats" in cli("search index b.csv -k 2 -o found.npz")
