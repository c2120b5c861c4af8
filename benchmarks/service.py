"""Time what a service does all day on real GPU workers, beside the same in this process.

    python benchmarks/service.py [--rows ROWS.npy] [PART ...]

`large` and `small` use case D. `fit` and `mixed` use 2²⁰ rows of 384 under the cosine metric: those
in ROWS.npy, or else Gaussian ones.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import clusters
import numpy as np
from clusters import beside, latencies, median_latency, seconds

import mgknn

QUERIES = 8 * clusters.BLOCK


def case_d(n_queries):
    from measuring import CASES, gaussian  # Not in the callers' processes, which need no GPU.

    return gaussian(*CASES["D"][:2], n_queries)


def large(_):
    from measuring import timed

    X, Q = case_d(4 * QUERIES)
    with mgknn.Index.build(X) as index:
        here = timed(partial(index.search, Q), 2)[0]
    with mgknn.local_cluster(1, "gpu") as client, mgknn.Index.build(X, client=client) as index:
        lazy, Q = clusters.on_workers(client, len(Q)), Q.get()
        searches = partial(index.search, Q), partial(clusters.search_lazily, client, index, lazy)
        index.search(Q)
        for source, search in zip(["NumPy", "Dask"], searches, strict=True):
            print(f"D, one worker, {len(Q):,} {source} queries: {here / seconds(search, 3):.0%}")


def _callers(address, threads, barrier, duration):
    index, Q = mgknn.attach("D", client=address), clusters.queries(100)
    index.search(Q[:1])
    barrier.wait()
    end = time.monotonic() + duration
    with ThreadPoolExecutor(threads) as pool:
        ask = partial(latencies, index, Q, lambda _: time.monotonic() < end)
        return sum(len(each.result()) for each in [pool.submit(ask) for _ in range(threads)])


def small(_, processes=8, duration=3):
    X, Q = case_d(QUERIES)
    context, Q = multiprocessing.get_context("spawn"), Q.get()
    with (
        ProcessPoolExecutor(processes, context) as pool,
        context.Manager() as manager,
        mgknn.local_cluster(4, "gpu") as client,
        mgknn.Index.build(X, client=client) as index,
    ):
        print(f"D, four workers, one query: {median_latency(index, Q):.2f} ms")
        took = clusters.warm_up(index, partial(index.search, Q), 4)
        index.search(Q)
        median = median_latency(index, Q, 1000)
        print(f"  with cached copies, which took {took:.1f} s of searching: {median:.2f} ms")
        index.publish("D")
        for count, threads in (1, 32), (processes, 1), (processes, 32):
            arguments = client.scheduler.address, threads, manager.Barrier(count), duration
            calls = [pool.submit(_callers, *arguments) for _ in range(count)]
            rate = sum(call.result() for call in calls) / duration
            print(f"  {count} processes of {threads} threads: {rate:,.0f} a second", flush=True)


def disk_seconds(X, folder):
    def write():
        with Path(folder, "plain").open("wb") as file:
            file.write(X.data)
            os.fsync(file.fileno())

    return seconds(write)


def fit(X):
    with mgknn.Index.build(X, "cosine") as index:
        index.search(X[:20_000], 16)
        here = seconds(partial(index.search, None, 15))
    print(f"Self-join in this process: {here:.2f} s")
    for n_workers in 1, 2:
        with (
            mgknn.local_cluster(n_workers, "gpu") as client,
            tempfile.TemporaryDirectory() as folder,
        ):
            build, made = partial(mgknn.Index.build, metric="cosine", client=client), []
            build(X[:50_000]).search(X[:20_000], 16)
            times = {"fit": seconds(lambda: made.append(build(X)))}  # noqa: B023
            for name in "first self-join", "second", "third":
                times[name] = seconds(partial(made[0].search, None, 15))
            times["save"] = seconds(partial(made[0].save, Path(folder, "index")))
            made.pop().close()
            times["load"] = seconds(partial(mgknn.load, Path(folder, "index"), client=client))
            times["a plain write and fsync"] = disk_seconds(X, folder)
            print(
                f"{n_workers} workers:", *(f"{k} {v:.2f} s;" for k, v in times.items()), flush=True
            )


def mixed(X):
    for n_workers in 1, 2:
        with mgknn.local_cluster(n_workers, "gpu") as client:
            index = mgknn.Index.build(X, "cosine", client=client)
            clusters.warm_up(index, partial(index.search, X[:QUERIES]), n_workers)
            index.search(X[: 3 * QUERIES])
            time.sleep(1)
            print(f"{n_workers} workers, one query: {median_latency(index, X):.2f} ms")
            beside(index, lambda: [index.search(X) for _ in range(2)], X, 0.02)  # noqa: B023


def main():
    parts = {part.__name__: part for part in (large, small, fit, mixed)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--rows", type=Path)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    gaussian = partial(np.random.default_rng(0).standard_normal, (2**20, 384), np.float32)
    wanted = {"fit", "mixed"} & set(options.parts or parts)
    X = np.load(options.rows) if options.rows else gaussian() if wanted else None
    for name in options.parts or parts:
        parts[name](X)


if __name__ == "__main__":
    main()
