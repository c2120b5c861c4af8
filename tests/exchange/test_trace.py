"""``mgknn.trace``."""

import itertools
import os
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import dask
import pytest

import mgknn
from mgknn import timeline
from mgknn.cluster.worker import span_exporter
from mgknn.deadline import Deadline
from mgknn.tracing import writer
from tests.datasets import gaussian, rows_and_queries
from tests.exchange.timelines import read, traced
from tests.faults import injection
from tests.faults.problem import Problem, actions
from tests.oracle import assert_exact
from tests.support import addresses, chunked, plain_cluster, wait_until

X, Q = rows_and_queries(gaussian, 0, 3000, 24, 50)
STEPS = {"queue", "broadcast", "screen", "verify", "exchange", "reduce"}


def assert_rows_do_not_overlap(events):
    spans = sorted((e["tid"], e["ts"], e["ts"] + e["dur"]) for e in events if e["ph"] == "X")
    assert all(a[0] != b[0] or a[2] <= b[1] for a, b in itertools.pairwise(spans))


def test_in_this_process(here):
    index = here.index(X)
    events = traced(lambda: index.search(Q, 3))
    assert [(e["lane"], e["name"]) for e in events] == [
        ("this process", "screen"),
        ("this process", "verify"),
    ]
    assert all((e["args"].get("device ms", 0) > 0) == (here.device == "gpu") for e in events)


@pytest.mark.parametrize("lazy", [False, True])
def test_on_a_cluster(shared_cluster, device, lazy):
    client = shared_cluster(3)
    index = mgknn.Index.build(X, client=client, device=device)
    # Blocks of up to 64 queries would become one batch whenever they arrived together.
    result = index.search(chunked(X[:200], (80, 120)), 3)
    events = traced(lambda: client.gather(client.compute(result)) if lazy else index.search(Q, 3))
    assert {event["name"] for event in events} == STEPS
    # Each batch is screened once in each of six shards.
    screens = [event for event in events if event["name"] == "screen"]
    assert sorted(event["lane"] for event in screens) == sorted(addresses(client) * 2 * (1 + lazy))
    assert all(("device ms" in event["args"]) == (device == "gpu") for event in screens)
    assert traced(lambda: None) == []


def test_any_number_in_flight(shared_cluster):
    index = mgknn.Index.build(X, client=shared_cluster(3), device="cpu")
    with ThreadPoolExecutor(40) as pool:
        events = traced(lambda: list(pool.map(index.search, [X[:100]] * 40)))
    assert sum(event["name"] == "screen" for event in events) == 40 * 6
    assert_rows_do_not_overlap(events)


def test_a_workers_death_and_the_clusters(device, tmp_path):
    problem, path = Problem(device), tmp_path / "run.json"
    with dask.config.set({"mgknn.stall-timeout": "2s"}), plain_cluster(2) as client:
        with mgknn.trace(path):
            model, victim = problem.fit(client), addresses(client)[0]
            problem.check(model)
            injection.Trap(client, tmp_path, "search", injection.freeze, [victim])
            problem.check(model)
            wait_until(lambda: "kill" in actions(model))
        events, _ = read(path)
        assert {"retry", "evict", "kill"} <= {e["name"] for e in events if e["ph"] == "i"}
        assert len({event["lane"] for event in events if event["name"] == "screen"}) >= 2
        with mgknn.trace(path):
            problem.check(model)
            client.close()
        assert read(path)[1]["dropped"] == 0


def test_100_000_steps_take_no_memory(tmp_path):
    with mgknn.trace(tmp_path / "run.json"):
        monitor = Deadline(None)
        for step in range(100_000):
            if step == 90_000:
                tracemalloc.start()
            with monitor.span("screen"):
                monitor.step()
        # The schedulers of other tests' clusters allocate in this process too.
        ours = [
            tracemalloc.Filter(True, f"*/{part}*") for part in ("timeline", "tracing/", "json/")
        ]
        held = sum(each.size for each in tracemalloc.take_snapshot().filter_traces(ours).traces)
        tracemalloc.stop()
    assert held < 100_000
    events, counts = read(tmp_path / "run.json")
    assert (len(events), counts) == (100_000, {"spans": 100_000, "dropped": 0})


def test_what_is_dropped_is_counted(tmp_path, monkeypatch, caplog):
    caplog.set_level("WARNING")
    monkeypatch.setattr(writer, "MOST_SPANS", 6)
    monkeypatch.setattr(writer, "MOST_ROWS", 3)
    with mgknn.trace(tmp_path / "run.json"):
        now = time.time()
        for start in [now] * 5 + [now + 2 * i for i in range(1, 6)]:
            timeline.active.add(timeline.Span("queue", start, 1, {}))
    assert read(tmp_path / "run.json")[1] == {"spans": 6, "dropped": 4}
    assert "left out 4 spans" in caplog.text


def _limit_outbox(most):
    span_exporter.MOST_WAITING = most


def test_so_is_what_a_worker_drops(shared_cluster, tmp_path):
    client = shared_cluster(1)
    index = mgknn.Index.build(X, client=client, device="cpu")
    expected = len(traced(lambda: index.search(Q, 3)))
    client.run(_limit_outbox, 0)
    try:
        with mgknn.trace(tmp_path / "run.json"):
            index.search(Q, 3)
    finally:
        client.run(_limit_outbox, span_exporter.MOST_WAITING)
    assert read(tmp_path / "run.json")[1] == {"spans": 0, "dropped": expected}


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_does_not_stop_the_job(caplog):
    caplog.set_level("WARNING")
    index = mgknn.Index.build(X, device="cpu")
    with mgknn.trace("/dev/full"):
        for _ in range(100):
            found = index.search(Q[:2], 3)
    assert_exact(X, Q[:2], 3, found)
    assert "is incomplete" in caplog.text


def test_errors_leave_a_whole_file_and_tracing_usable(tmp_path):
    path = tmp_path / "run.json"
    with pytest.raises(FileNotFoundError), mgknn.trace(tmp_path / "absent" / "run.json"):
        pytest.fail("the path is checked first")
    with pytest.raises(RuntimeError, match="already"), mgknn.trace(path), mgknn.trace(path):
        pytest.fail("traces do not nest")
    assert read(path) == ([], {"spans": 0, "dropped": 0})
    assert timeline.active is None
