"""Reading from a store or a web server that refuses, fails or sends too much."""

import gc
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import h5py
import numpy as np
import pytest

import mgknn
from mgknn.storage import folder
from tests.service.reading import read
from tests.service.s3 import Failure
from tests.service.writers import WRITERS

ROWS = np.arange(20, dtype=np.float32).reshape(5, 4)


def upload(s3, *names):
    for name in names:
        WRITERS[name](name, ROWS, [*"abcde"])
    s3.reset({str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()})


def test_the_right_to_get_objects_is_enough(s3, cli):
    """Without the right to list, S3 answers 403 for a key that is absent."""
    mgknn.Index.build(ROWS).save("index")
    np.save("x.npy", ROWS)
    upload(s3)
    present = {f"/bucket/{key}" for key in s3.objects()}
    s3.watch(lambda r: None if r.path in present else Failure(403))
    for rows in "index", "x.npy":
        cli(f"search s3://bucket/{rows} s3://bucket/x.npy -k 1 -o r.npz --device cpu")
        with np.load("r.npz") as found:
            assert found["positions"].ravel().tolist() == [*range(5)]
    assert "Permission denied" in cli("build s3://bucket/absent.npy i", code=2)


@pytest.mark.parametrize(("name", "step"), [("packed.npz", 1), ("x.h5", 5)])
def test_no_library_hides_a_failed_request(s3, cli, name, step):
    upload(s3, name)
    read(url := f"s3://bucket/{name}")
    for each in [r for r in s3.requests if r.method == "GET"][::step]:
        s3.watch(lambda r, n=each.number: Failure(503) if r.number == n else None)
        with pytest.raises((OSError, ValueError), match=r"(?i)unavailable"):
            read(url)


def test_an_error_keeps_no_object_of_h5pys_for_the_collector(s3, cli):
    """To free it on fsspec's thread would stall the next read until it timed out."""
    upload(s3, "x.h5")
    read(url := "s3://bucket/x.h5")
    last = s3.requests[-1].number
    s3.watch(lambda r: Failure(503) if r.number == last else None)

    def alive():
        return {id(each) for each in gc.get_objects() if type(each) in (h5py.File, h5py.Dataset)}

    before = alive()
    with pytest.raises(ValueError, match="cannot be read") as caught:
        read(url)
    assert alive() <= before, caught


class Handler(SimpleHTTPRequestHandler):
    """It ignores ranges, and answers a path that begins with a number with that status."""

    def send_head(self):
        if (status := self.path.split("/")[1]).isdigit():
            return self.send_error(int(status))
        return super().send_head()

    def log_message(self, *_):
        pass


@pytest.fixture
def web(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        (thread := threading.Thread(target=server.serve_forever, args=(0.02,))).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


def test_a_web_servers_failure_is_no_absence(web):
    for status, cause in (404, "No saved index"), (403, "Permission denied"), (503, "Unavailable"):
        with pytest.raises(OSError, match=cause):
            mgknn.load(f"{web}/{status}/index")


def test_a_web_server_that_ignores_ranges(web, cli, monkeypatch):
    np.save("x.npy", ROWS)
    mgknn.Index.build(ROWS).save("index")
    assert read(f"{web}/x.npy")[0] == ROWS.tolist()
    cli(f"search {web}/index {web}/x.npy -k 1 -o r.npz --device cpu")
    monkeypatch.setattr(folder, "_MOST_SENT_WHOLE", 100)
    assert "Download it first" in cli(f"build {web}/x.npy i", code=2)
