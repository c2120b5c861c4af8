"""Real signals during saving, loading and serving."""

import shutil

import dask
import pytest
from distributed import Client

import mgknn
from tests.faults import injection
from tests.faults.injection import Trap, nannies
from tests.faults.problem import Problem, wait_until_whole
from tests.faults.test_membership import lose_for_good
from tests.service.scraping import scrape
from tests.support import plain_cluster, wait_until


@pytest.fixture(autouse=True)
def short_timeouts():
    with dask.config.set({"mgknn.stall-timeout": "2s"}):
        yield


def test_workers_fail_in_mid_save_and_in_mid_load(tmp_path):
    problem, folder = Problem("cpu"), tmp_path / "index"
    with plain_cluster(2) as client:
        model = problem.fit(client)
        frozen = Trap(client, tmp_path, "save", injection.freeze)
        model.save(folder)
        assert frozen.sprung
        problem.check(mgknn.load(folder, device="cpu"))
        wait_until_whole(model, 2)
        problem.close()

        crashed = Trap(client, tmp_path, "restore", injection.segfault)
        with mgknn.load(folder, client=client, device="cpu") as loaded:
            assert crashed.sprung
            problem.check(loaded)
            wait_until_whole(loaded, 2)
        counted = scrape(client.cluster.scheduler.http_server.port).total
        assert counted("mgknn_kills_total") == 1
        assert counted("mgknn_workers_lost_total") == 2
        assert counted("mgknn_retries_total") >= 1
        assert counted("mgknn_evictions_total") >= 1


def test_rows_whose_every_copy_is_gone_are_reloaded(tmp_path, device, cli):
    problem, folder = Problem(device), tmp_path / "index"
    problem.fit(None).save(folder)
    with plain_cluster(3) as client:
        first, second, _ = nannies(client)
        address, page = client.scheduler.address, client.cluster.scheduler.http_server.port
        with Client(address, set_as_default=False) as publisher:
            loaded = mgknn.load(folder, client=publisher, device=device, replicas=1)
            # That deletes the files that it came from, so it has to turn to the new ones.
            loaded.save(folder)
            loaded.publish("model")

        # Nobody asks for it meanwhile.
        lose_for_good(client, first)
        wait_until(lambda: scrape(page).total("mgknn_repairs_total") >= 2)
        model = mgknn.attach("model", client=client)
        problem.check(model)
        events = wait_until_whole(model, 2)["events"]
        assert sum("reloaded from its files" in event["message"] for event in events) == 2
        wait_until(lambda: all(len(s["copies"]) == 1 for s in model.index_.status()["shards"]))

        away = shutil.move(folder, tmp_path / "away")
        with dask.config.set({"mgknn.recovery-timeout": "2s"}):
            lose_for_good(client, second)
            with pytest.raises(mgknn.DataLostError, match=f"Reloading from {folder} failed"):
                model.predict(problem.Q)
            assert "is missing" in str(model.index_.status()["events"])
            assert "unavailable" in cli(f"status --scheduler {address}", code=1)
            assert scrape(page).total("mgknn_index_available", index="model") == 0
            assert scrape(page).total("mgknn_copies_missing", index="model") == 3
            shutil.move(away, folder)
            wait_until_whole(model, 1)
        problem.check(model)


def test_the_scheduler_serves_an_index_that_comes_late_on_workers_that_come_late(tmp_path, cli):
    problem, folder = Problem("cpu"), tmp_path / "index"
    with (
        dask.config.set({"mgknn.serve": {"late": str(folder)}}),
        plain_cluster(1, scheduler_kwargs={"preload": "mgknn.preload"}) as client,
    ):
        status = f"status --scheduler {client.scheduler.address}"
        assert "manifest.json is missing" in cli(status, code=1)
        with (
            dask.config.set({"mgknn.recovery-timeout": "100ms"}),
            pytest.raises(mgknn.ClusterError, match=r"serving 'late'.* No saved index is at"),
        ):
            mgknn.attach("late", client=client)
        with pytest.raises(mgknn.DeadlineError, match=f"No saved index is at .*{folder.name}"):
            mgknn.attach("late", client=client, timeout=0.5)
        problem.fit(None).save(folder)
        model = mgknn.attach("late", client=client)
        assert len(model.index_.status()["shards"]) == 2
        client.cluster.scale(3)
        wait_until(lambda: len(model.index_.status()["shards"]) == 6)
        wait_until_whole(model, 3)
        assert model.kneighbors(problem.Q)[1].tolist() == problem.neighbors[1].tolist()
        cli(status)

        # A new edition is saved there but not served, and then every copy of the old one goes.
        (newer := Problem("cpu", seed=1)).fit(None).save(folder)
        problem.check(model)
        client.cluster.scale(0)
        wait_until(lambda: not client.nthreads())
        client.cluster.scale(1)
        wait_until(lambda: model.index_.status()["state"] == "ok")
        newer.check(model)

        problem.fit(None).save(other := tmp_path / "other")
        served = cli(f"serve {other} --name late --scheduler {client.scheduler.address}")
        for output in served, cli(status):
            assert f"A restart of the scheduler brings back {folder}" in output
