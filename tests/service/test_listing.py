"""Which files a folder or a glob stands for."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from tests.service.reading import read

pytestmark = pytest.mark.usefixtures("cli")


def write(*names):
    """Each file has one value: its place among `names`."""
    for value, path in enumerate(map(Path, names)):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".npy":
            np.save(path, [[value]])
        elif path.suffix == ".zarr":
            zarr.create_array(path, data=np.array([[value]]), config={"write_empty_chunks": True})
        elif path.suffix == ".parquet":
            pq.write_table(pa.table({"a": [value]}), path)
        else:
            path.write_text(f"a\n{value}\n")


def values(path):
    return [value for (value,) in read(path)[0]]


@pytest.mark.parametrize("suffix", ["npy", "csv", "zarr", "parquet"])
def test_folders_and_globs_are_read_in_natural_order(suffix):
    names = "_day=1/0", "p2", "p10", "sub/deep/p1", "_temporary/p3", ".p4"
    write(*(f"x/{name}.{suffix}" for name in names), "x/README.md", "x/_SUCCESS")
    assert values("x") == values("x/*") == values("x/**") == [0, 1, 2, 3]
    assert (values(f"x/p*.{suffix}"), values(f"?/**/p?.{suffix}")) == ([1, 2], [1, 3])


def test_a_name_is_a_pattern_only_if_no_file_has_it(cli):
    write("a[1].npy", "a1.npy", "b1.npy", "f[1]/1.npy", "real/1.npy")
    assert (values("a[1].npy"), values("b[1].npy"), values("f[1]/*.npy")) == ([0], [2], [3])
    Path("recent").symlink_to("real")
    assert values("re*") == values("re*/1.npy") == [4]
    assert "matches no file" in cli("build 'c*.npy' index", code=2)


def test_no_file_is_left_out_in_silence(cli):
    write("x/1.npy", "x/2.csv", "y/1.csv", "y/2.csv.gz", "z/1.parquet", "z/2.npy")
    assert "several formats: .csv, .npy" in cli("build x index", code=2)
    for folder, left_out, value in ("y", "2.csv.gz", 2), ("z", "2.npy", 4):
        with pytest.warns(UserWarning, match=f"leaves out 1, such as .*{left_out}"):
            assert values(folder) == [value]
    write("delta/1.parquet", "delta/_delta_log/0.json")
    assert "Delta format" in cli("build 'delta/*.parquet' index", code=2)
    np.save("x/3.npy", [[1, 2]])
    assert "3.npy has 2 values, where 1 were" in cli("build 'x/*.npy' index", code=2)


@pytest.mark.parametrize("root", ["out", "run=1"])
def test_a_spark_stream_has_only_the_files_of_its_log(cli, root):
    names = "d=a b/1", "d=a b/2", "d=c/1", "d=c/2", "d=c/0"
    write(*(f"{root}/{name}.parquet" for name in names))
    (logs := Path(root, "_spark_metadata")).mkdir()
    for log, listed in {"8": names[4:], "9.compact": names[:2], "10": names[2:3]}.items():
        paths = (f"s3a://old/{root}/{name.replace(' ', '%20')}.parquet" for name in listed)
        entries = (json.dumps({"path": path, "size": 1, "action": "add"}) for path in paths)
        (logs / log).write_text("\n".join(["v1", *entries]))
    for path, expected in (
        (root, [0, 1, 2]),
        (f"{root}/d=c", [2]),
        (f"{root}/*/*.parquet", [0, 1, 2]),
    ):
        with pytest.warns(UserWarning, match="does not list 2 of the files"):
            assert values(path) == expected
    Path(root, "d=c/1.parquet").unlink()
    assert "1.parquet is missing, though" in cli(f"build {root} index", code=2)
    for log in [*logs.iterdir()]:
        log.unlink()
    with pytest.warns(UserWarning, match="list 4"), pytest.raises(ValueError, match="no data"):
        values(root)
