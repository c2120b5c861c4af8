"""Emulate several GPUs: real workers, comms, copies and merges around the waits of emulation.py.

    python benchmarks/scale_out.py [--slower N] [--long] [CASE ...]

100% is the rate of one GPU in one process, times the GPUs. Give it two cores for each worker.
"CPU here" is that of the caller, the scheduler and the nannies.
"""

import argparse
import time
from dataclasses import dataclass
from functools import partial

import clusters
import dask
import emulation
import numpy as np
import psutil
from distributed import get_client

import mgknn
from mgknn.cluster.protocol.calls import Channel
from mgknn.settings import Limits

WIDTH, QUERIES = 128, 409_600
#: Bytes of a row on a GPU, with its screening copy; and the share of a GPU that copies may fill.
ROW_BYTES, USABLE = 784, 0.89


@dataclass(frozen=True)
class Case:
    workers: int
    groups: int
    #: The index, in units of case D. A GPU holds four.
    size: int = 1
    slow: tuple = ()
    #: How many rows each row stands for.
    scale: int = 256

    @property
    def gpus(self):
        return self.workers - len(self.slow) / 2


CASES = {
    "D-on-4": Case(4, 4),
    "D-on-8": Case(8, 8),
    "needs-8": Case(8, 1, size=32),
    "needs-2": Case(8, 4, size=8),
    "one-slow": Case(8, 8, slow=(0,)),
    "self-join": Case(8, 8, scale=1),
}


def build(client, case, slower):
    """With whole shards of real bytes. The self-join has every row, as bytes to spare the disk."""
    n_rows = emulation.ROWS_D // case.scale
    capacity = int(4 * n_rows * ROW_BYTES / USABLE)
    client.register_plugin(emulation.Emulate(capacity, case.scale, case.slow, slower))
    rows = np.zeros((case.size * n_rows, WIDTH), np.uint8 if case.scale == 1 else np.float32)
    with dask.config.set({"mgknn.shard-size": 2**27 * rows.itemsize // case.scale}):
        return mgknn.Index.build(rows, client=client)


def wire_bytes(function):
    before = psutil.net_io_counters().bytes_sent
    function()
    return psutil.net_io_counters().bytes_sent - before


def call_ms(client, count=300):
    """This process's CPU time for a small call to a worker, as the scheduler's for a report is."""
    worker, limits = min(client.nthreads()), Limits.current()

    async def calls():
        for _ in range(count):
            await Channel(client, worker, limits).call("idle")

    began = time.process_time()
    client.sync(calls)
    return 1e3 * (time.process_time() - began) / count


def measure(name, options):
    case, client = CASES[name], get_client()

    def report(source, count, search):
        ideal = count * case.size * emulation.SECONDS_A_QUERY * options.slower / case.gpus
        runs, began = 5 if ideal < 0.5 else 1, time.process_time()
        took, used = clusters.seconds(search, runs), (time.process_time() - began) / runs
        cells = f"{count:,} | {took * 1e3:,.0f} | {count / took:,.0f} | {ideal / took:.0%}"
        print(f"| {name} | {source} | {cells} | {used * 1e3:,.0f} |", flush=True)

    with build(client, case, options.slower) as index:
        Q = clusters.queries(QUERIES)
        warming = partial(index.search, Q[: QUERIES // case.size])
        print(
            f"({clusters.warm_up(index, warming, case.groups):.1f} s until every group was there)"
        )
        warming()
        if name == "self-join":
            return report("its rows", emulation.ROWS_D, partial(index.search, None))
        for count in [QUERIES, 10 * QUERIES][: 1 + (options.long and case.size == 1)]:
            report("NumPy", count, partial(index.search, clusters.queries(count)))
            lazy = clusters.on_workers(client, count)
            report("Dask", count, partial(clusters.search_lazily, client, index, lazy))
        if case.size == 1:
            each = wire_bytes(partial(index.search, Q)) / len(Q)
            print(f"({each:.0f} bytes a query on the wire; {call_ms(client):.2f} ms a small call)")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--long", action="store_true", help="also with ten times the queries")
    parser.add_argument(
        "--slower", type=float, default=1, help="GPUs, for a machine with few cores"
    )
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    print("The GPUs are emulated.\n")
    print("| Case | Queries from | Queries | ms | A second | Efficiency | CPU here, ms |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for workers in sorted({CASES[name].workers for name in options.cases or CASES}):
        with mgknn.local_cluster(workers, "cpu"):
            for name in options.cases or CASES:
                if CASES[name].workers == workers:
                    measure(name, options)


if __name__ == "__main__":
    main()
