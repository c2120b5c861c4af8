"""Workers fail under an index that is being written to, and nothing that returned is lost."""

import os
import signal

import dask
import dask.array as da
import pytest

import mgknn
from tests.faults import injection as faults
from tests.faults.injection import alive, nannies, pids
from tests.faults.test_membership import lose_for_good
from tests.live import served, traffic
from tests.support import plain_cluster, wait_until


@pytest.fixture(scope="module")
def three_workers(three_workers):
    three_workers.register_plugin(traffic.MorePhases())
    return three_workers


@pytest.fixture(params=["folder", "no folder"])
def index(request, client, device, tmp_path):
    if request.param == "folder":
        traffic.build(device="cpu").save(tmp_path / "index")
        made = mgknn.load(tmp_path / "index", writable=True, client=client, device=device)
    else:
        made = traffic.build(client=client, device=device)
    with made:
        yield made


def test_crashes_in_commits_and_compactions(client, index, trap):
    """The soak has every phase for both."""
    phases = ["after commit", "after switch" if index.status()["folder"] else "store"]
    index.publish("shop")
    attached = mgknn.attach("shop", client=client)
    with traffic.Traffic([index, attached], [attached], compacting=index, pause=0.02) as busy:
        for phase in phases:
            sprung = trap(client, phase, faults.kill)
            wait_until(lambda: sprung.sprung and not alive(sprung.pid))  # noqa: B023
            rounds = [*busy.rounds]
            wait_until(lambda: busy.has_gone_on_since(rounds))  # noqa: B023
            faults.wait_for_replacements(client)
    mgknn.unpublish("shop", client=client)
    assert "writer" in {event["action"] for event in index.status()["events"]}


@pytest.mark.parametrize("phase", ["before commit", "after commit"])
def test_a_frozen_writer_is_replaced_and_does_no_harm_when_it_wakes(client, index, trap, phase):
    with dask.config.set({"mgknn.kill": False}):
        traffic.write(index, 0, 1)
        frozen = trap(client, phase, faults.freeze)
        try:
            added = sum(traffic.write(index, 0, step) for step in (2, 3, 4))
        finally:
            os.kill(frozen.pid, signal.SIGCONT)
        wait_until(lambda: {w["state"] for w in index.status()["workers"].values()} == {"up"})
    traffic.check(traffic.ask(index), [4], [4])
    first = len(traffic.BASE) + len(traffic.rows_after(0, 1))
    assert index.upsert(traffic.BASE[:1], [-1]).tolist() == [first + added]


def test_a_lazy_result_keeps_its_version_through_a_change_of_writer(client, index):
    for step in 1, 2, 3:
        traffic.write(index, 0, step)
    lazy = traffic.ask(index, da.from_array(traffic.QUERIES, 1))
    traffic.write(index, 0, 4)
    index.compact()
    os.kill(pids(client)[index.status()["writer"]], signal.SIGKILL)
    traffic.write(index, 0, 5)
    log = client.cluster.scheduler.plugins["mgknn"].state.logs[index._shards.id]
    # Once this segment has gone, so has all else that only time was keeping.
    (second,) = (spec.id for *_, spec in log.head.sharded)
    index.compact()
    wait_until(lambda: second not in log.segments.values())
    traffic.check(dask.compute(*lazy, scheduler=client), [3], [3])
    del lazy
    wait_until(lambda: len(log.segments) == 1 and not log.pins)


def test_writes_with_no_folder_follow_the_workers(device):
    with plain_cluster(4) as client, mgknn.Index.create(12, client=client, device=device) as index:

        def nanny_of(address):
            return next(n for n in nannies(client) if n.worker_address == address)

        def mirrored():
            status = index.status()
            return status["state"] == "ok" and len(status["mirrors"]) == 2 and status

        index.upsert(traffic.BASE, range(300))
        lazy = index.search(da.from_array(traffic.BASE[8:9]), 1)[1]
        index.delete([8])
        lose_for_good(client, nanny_of(index.status()["writer"]))
        client.retire_workers([wait_until(mirrored)["writer"]], close_workers=True)
        assert index.search(traffic.BASE[7:8], 1)[1].tolist() == [[7]]
        assert lazy.compute(scheduler=client).tolist() == [[8]]
        mirrors = [*map(nanny_of, wait_until(mirrored)["mirrors"])]
        for nanny in mirrors:
            lose_for_good(client, nanny)
        client.cluster.scale(len(client.cluster.workers) + 1)
        with (
            dask.config.set({"mgknn.recovery-timeout": "3s"}),
            pytest.raises(mgknn.DataLostError, match="index's writes"),
        ):
            index.count()


def test_a_served_folder_comes_back_after_every_process_is_killed(tmp_path, device):
    traffic.build(device="cpu").save(folder := tmp_path / "index")
    victims = "client", "scheduler", "worker"
    done = served.one_life(tmp_path / "first", folder, 0, device, victims, "after commit")
    assert served.one_life(tmp_path / "second", folder, done, device) == done + 1
