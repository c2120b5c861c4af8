import shlex

import numpy as np
import pytest
from click.testing import CliRunner

import mgknn
from mgknn.cli import main
from mgknn.storage import contents
from mgknn.storage.readers import idsurvey
from tests.service.s3 import Server, environment, using


@pytest.fixture
def data():
    """Rows, with duplicates for ties to break, and queries."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 8)).astype(np.float32)
    X[250:] = X[:50]
    return X, rng.normal(size=(20, 8)).astype(np.float32)


@pytest.fixture(autouse=True)
def few_buckets(request, monkeypatch):
    """With small steps a few ids go to disk, where each bucket costs a millisecond or so."""
    if {"small_files", "tiny_steps"} & set(request.fixturenames):
        monkeypatch.setattr(idsurvey, "_BUCKETS", 4)


@pytest.fixture
def small_files(monkeypatch):
    """In this process only, so that a few rows make many saved shards and batches."""
    monkeypatch.setattr(contents, "STEP_BYTES", 1500)


@pytest.fixture
def client(shared_cluster):
    """Two workers, left with nothing published."""
    client = shared_cluster(2)
    yield client
    for name in mgknn.published(client=client):
        mgknn.unpublish(name, client=client)


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command line in a scratch folder, and returns its output."""
    monkeypatch.chdir(tmp_path)

    def run(line, code=0):
        result = CliRunner().invoke(main, shlex.split(line), "", catch_exceptions=False)
        assert result.exit_code == code, result.output
        if code:
            (error,) = result.stderr.splitlines()
            assert error.startswith("Error: ")
        return result.output

    return run


@pytest.fixture(scope="session")
def s3_server():
    yield (server := Server())
    server.close()


@pytest.fixture(scope="module")
def sealed(s3_server):
    with using(environment(s3_server.port)):
        yield s3_server


@pytest.fixture
def s3(sealed):
    sealed.reset()
    return sealed
