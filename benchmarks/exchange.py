"""Time the exchange of queries and partial results over each transport, and count its bytes.

    python benchmarks/exchange.py [--workers N] [TRANSPORT ...]

Each worker gets a GPU of its own if there are enough; otherwise all share the first. UCX listens
on every interface, so run this on a trusted network or in a network namespace.
"""

import argparse
import importlib
import json
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import dask
import numpy as np
from distributed import Client, LocalCluster, Security

import mgknn
from mgknn.cluster.client import dispatch
from mgknn.cluster.client.shares import Sizes
from mgknn.search.driver import gpu_count

TRANSPORTS = ["tcp", "tls", "ucx", "nccl"]
ROWS, WIDTH, QUERIES, RUNS = 2**20, 128, 16_384, 7


def start(transport, n_workers):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 2}
    options |= {"protocol": "tcp" if transport == "nccl" else transport, "n_workers": n_workers}
    options |= {"silence_logs": logging.ERROR}
    if transport == "tls":
        options["security"] = Security.temporary()
    if n_workers <= gpu_count():
        return importlib.import_module("dask_cuda").LocalCUDACluster(**options)
    context = {"create-cuda-context": transport == "ucx"}
    return LocalCluster(config={"distributed-ucxx": context}, **options)


def traced(call, transport):
    """The call's milliseconds; then, for the broadcast and the exchange, the slowest worker's
    milliseconds and the megabytes that crossed between workers."""
    with tempfile.TemporaryDirectory() as folder:
        with mgknn.trace(path := Path(folder, "run.json")):
            began = time.perf_counter()
            call()
            figures = [(time.perf_counter() - began) * 1e3]
        events = json.loads(path.read_text())["traceEvents"]
    for name in ("broadcast", "exchange"):
        spans = [event for event in events if event["name"] == name]
        if {span["args"]["transport"] for span in spans} != {transport}:
            raise SystemExit(f"The {name} did not go over {transport}.")
        figures.append(max(span["dur"] for span in spans) / 1e3)
        figures.append(sum(span["args"]["bytes"] for span in spans) / 1e6)
    return figures


def measure(transport, n_workers):
    rng = np.random.default_rng(0)
    X, Q = (rng.standard_normal((n, WIDTH), np.float32) for n in (ROWS, QUERIES))
    exchange = "nccl" if transport == "nccl" else "dask"
    # One batch on all the workers, so that each step is timed by itself.
    with (
        dask.config.set({"mgknn.exchange": exchange, "mgknn.cache-size": 0}),
        mock.patch.object(dispatch, "batch_sizes", return_value=Sizes(QUERIES, QUERIES)),
        start(transport, n_workers) as cluster,
        Client(cluster) as client,
        mgknn.Index.build(X, client=client, device="gpu", replicas=1) as index,
    ):
        for k in (10, 100):
            # Each worker coordinates once, and so connects to the others.
            for _ in range(n_workers):
                index.search(Q, k)
            runs = [traced(lambda: index.search(Q, k), transport) for _ in range(RUNS)]  # noqa: B023
            cells = " | ".join(f"{statistics.median(run):.1f}" for run in zip(*runs, strict=True))
            print(f"| {transport} | {k} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("transports", nargs="*", help=f"of {', '.join(TRANSPORTS)}; by default all")
    parser.add_argument("--workers", type=int, default=max(4, gpu_count()))
    parser.add_argument("--rows-only", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.transports) - set(TRANSPORTS):
        parser.error(f"no such transport: {', '.join(sorted(unknown))}")
    if options.rows_only:
        return measure(*options.transports, options.workers)
    print(f"{options.workers} workers, {gpu_count()} GPUs; {QUERIES:,} queries; median of {RUNS}\n")
    print("| Transport | k | Search ms | Broadcast ms | MB | Exchange ms | MB |")
    print("|---|--:|--:|--:|--:|--:|--:|", flush=True)
    # A process each, because UCX and NCCL keep state for as long as their process lives.
    for transport in options.transports or TRANSPORTS:
        arguments = transport, "--rows-only", f"--workers={options.workers}"
        subprocess.run([sys.executable, __file__, *arguments], check=False)


if __name__ == "__main__":
    main()
