"""Filters and writes on one GPU: ``python benchmarks/live.py [--rows R.npy] [part ...]``.

Without ``--rows``, case R's place is taken by Gaussian rows of its shape.
"""

import argparse
import itertools
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import clusters
import cupy as cp
import measuring
import numpy as np

import mgknn

BATCH = 10_000


def shares(n_rows):
    """An attribute of which ``< 1000 * share`` passes that share of the rows, scattered."""
    return {"lot": np.random.default_rng(0).integers(1000, size=n_rows)}


def checked(index, X, Q, passing, metric, where):
    """Seconds for the queries, whose answers are compared with a float64 search."""
    seconds, (_, found) = measuring.timed(partial(index.search, Q, where=where), 5)
    rows = np.flatnonzero(passing)
    expected = rows[measuring.truth(X[cp.asarray(rows)], Q[:32], 10, metric)]
    assert measuring.exact_share(found, expected) == 1
    return seconds


def filters(name, X, Q, metric):
    lots = (attributes := shares(len(X)))["lot"]
    with mgknn.Index.build(X, metric, attributes=attributes) as index:
        plain = measuring.timed(partial(index.search, Q), 5)[0]
        print(f"{name}, no filter: {plain * 1e3:.1f} ms")
        for most in 500, 100, 10, 1:
            seconds = checked(index, X, Q, lots < most, metric, [("lot", "<", most)])
            rate = f"{len(Q) / seconds:,.0f} queries/s, {plain / seconds:.0%} of the plain rate"
            print(f"  {most / 10:g}% pass: {seconds * 1e3:.2f} ms, {rate}", flush=True)
        one, fresh = Q[:1].get(), itertools.count()
        print(f"  one query: {1e3 * clusters.seconds(partial(index.search, one), 101):.2f} ms")
        for width in 500, 100, 1:
            new = clusters.seconds(
                lambda width=width: index.search(
                    one, where=[("lot", ">=", at := next(fresh)), ("lot", "<", at + width)]
                ),
                101,
            )
            print(f"  with a new filter that passes {width / 10:g}%: {new * 1e3:.2f} ms")
        index.delete(where=[("lot", "<", 100)])
        seconds = checked(index, X, Q, lots >= 100, metric, None)
        print(f"  10% deleted: {seconds * 1e3:.1f} ms, {plain / seconds:.0%}", flush=True)


def upserts(R, folder):
    """Half of each batch's ids are new, and half replace rows."""
    count, rng = 60, np.random.default_rng(0)
    for kind, spell in ("integer", lambda ids: ids), ("text", lambda ids: ids.astype(str)):
        halves = [
            (
                rng.choice(max(1, n) * BATCH, BATCH // 2, False),
                (n + 1) * BATCH + np.arange(BATCH // 2),
            )
            for n in range(count)
        ]
        batches = [spell(np.concatenate(each)) for each in halves]
        with mgknn.Index.create(R.shape[1], "cosine", path=f"{folder}/{kind}") as index:
            began = time.perf_counter()
            for n, ids in enumerate(batches):
                index.upsert(R[n * BATCH :][:BATCH], ids, shares(BATCH))
            rate = count * BATCH / (time.perf_counter() - began)
        print(f"Upserts of {BATCH:,} rows with {kind} ids: {rate:,.0f} rows/s", flush=True)


def one_row(R, Q, folder):
    def write_and_find(index, keys):
        row = Q[(key := next(keys)) % len(Q)][None]
        (position,) = index.upsert(row, [key], shares(1))
        assert position in index.search(row)[1]

    with mgknn.local_cluster(2) as client:
        for rows in R[: len(R) // 10], R:
            columns = {"ids": np.arange(len(rows)), "attributes": shares(len(rows))}
            with mgknn.Index.build(rows, "cosine", **columns) as built:
                built.save(path := f"{folder}/{len(rows)}")
            with mgknn.load(path, writable=True, client=client) as index:
                step = partial(write_and_find, index, keys := itertools.count())
                clusters.seconds(step, 20)
                both = clusters.seconds(step, 101)
                alone = clusters.seconds(lambda: index.upsert(Q[:1], [next(keys)]), 51)
                print(
                    f"One row through two workers, among {len(rows):,}: {alone * 1e3:.1f} ms; "
                    f"with the search that finds it {both * 1e3:.1f} ms",
                    flush=True,
                )
                steady_writes(index, Q)


def steady_writes(index, Q):
    """Single queries, beside a writer that replaces a row fifty times a second."""

    def write():
        for key in itertools.count():
            if done.wait(0.02):
                return
            index.upsert(Q[key % len(Q)][None], [key * 7], shares(1))

    def latencies():
        end = time.perf_counter() + 2.5
        times = clusters.latencies(index, Q, lambda _: time.perf_counter() < end)
        return "median {:.2f} ms, p99 {:.2f} ms".format(*np.percentile(times, [50, 99]))

    time.sleep(1.5)
    idle, done = latencies(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        try:
            writing, busy = pool.submit(write), latencies()
        finally:
            done.set()
        writing.result()
    print(f"  One query: {idle}; during writes {busy}", flush=True)


def after_writes(R, Q):
    def times():
        batch = measuring.timed(partial(index.search, on_gpu), 5)[0]
        return np.array([batch * 1e3, clusters.median_latency(index, Q)])

    on_gpu, rng = cp.asarray(Q), np.random.default_rng(0)
    with mgknn.Index.build(R, "cosine", ids=np.arange(len(R)), attributes=shares(len(R))) as index:
        fresh, began = times(), time.perf_counter()
        for key in rng.choice(len(R), BATCH, False):
            index.upsert(R[key][None], [key])
        seconds = (time.perf_counter() - began) / BATCH
        print(f"{BATCH:,} writes of one row, with no folder: {seconds * 1e3:.1f} ms each")
        for when in "at once", "two seconds later":
            (batch, single), (more, slower) = (found := times()), found / fresh - 1
            print(f"  {when}: {batch:.1f} ms ({more:+.0%}); one query {single:.2f} ({slower:+.0%})")
            time.sleep(2)
        steady_writes(index, Q)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["filters", "upserts", "after", "cluster"])
    parser.add_argument("--rows", type=Path, help="case R's rows, with queries.npy beside them")
    options = parser.parse_args()
    if options.rows:
        R, Q = np.load(options.rows), np.load(options.rows.with_name("queries.npy"))
    else:
        R, Q = (each.get() for each in measuring.gaussian(2**20, 384))
    with tempfile.TemporaryDirectory() as folder:
        if "filters" in options.parts:
            filters("R", cp.asarray(R), cp.asarray(Q), "cosine")
            filters("D", *measuring.gaussian(*measuring.CASES["D"][:2]), "euclidean")
        if "upserts" in options.parts:
            upserts(R, folder)
        if "after" in options.parts:
            after_writes(R, Q)
        if "cluster" in options.parts:
            one_row(R, Q, folder)


if __name__ == "__main__":
    main()
