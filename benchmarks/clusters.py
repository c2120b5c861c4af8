"""What the benchmarks of clusters share. It needs no GPU."""

import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dask.array as da
import numpy as np
from distributed import wait

#: Queries in one block of a Dask array.
BLOCK = 12_800


def seconds(function, runs=1):
    """The median."""
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def queries(count, width=128):
    some = np.random.default_rng(1).standard_normal((min(count, BLOCK), width), np.float32)
    return np.resize(some, (count, width))


def on_workers(client, count, width=128):
    """Queries as a Dask array, with as many blocks on each worker."""
    workers, name = sorted(client.nthreads()), f"queries-{time.monotonic_ns()}"
    blocks = [
        client.submit(queries, BLOCK, width, key=(name, i, 0), workers=[workers[i % len(workers)]])
        for i in range(count // BLOCK)
    ]
    wait(blocks)
    chunks = (BLOCK,) * len(blocks), (width,)
    return da.Array({block.key: block for block in blocks}, name, chunks, np.float32)


def search_lazily(client, index, lazy, k=10):
    """The results stay on the workers."""
    wait(client.persist(index.search(lazy, k)[1]))


def warm_up(index, search, n_groups):
    """Search until the cached copies are there. Returns the seconds that that took."""
    began = time.perf_counter()
    while True:
        search()
        groups = index.status()["groups"]
        if len(groups) >= n_groups and len(set().union(*groups)) == sum(map(len, groups)):
            return time.perf_counter() - began
        if time.perf_counter() - began > 120:
            raise SystemExit(f"Expected {n_groups} groups, but there are {len(groups)}.")


def latencies(index, Q, going):
    """Of single queries, one after another, in ms."""
    times = []
    while going(len(times)):
        times.append(1e3 * seconds(partial(index.search, Q[len(times) % len(Q)][None])))
    return np.array(times)


def beside(index, batch, Q, pause):
    """Single queries, `pause` seconds apart, while a large batch runs."""
    alone, done = seconds(batch), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        singles = pool.submit(latencies, index, Q, lambda _: not done.wait(pause))
        time.sleep(2 * pause)
        shared = seconds(batch)
        done.set()
    median, p99 = np.percentile(times := singles.result(), [50, 99])
    print(
        f"  {len(times)} queries beside a batch of {alone:.1f} s: median {median:.1f} ms, "
        f"p99 {p99:.1f} ms; the batch takes {shared / alone - 1:+.0%}",
        flush=True,
    )


def median_latency(index, Q, count=200):
    return np.median(latencies(index, Q, lambda done: done < count))
