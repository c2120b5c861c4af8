"""Emulate two hosts of two GPUs each, in network namespaces joined by rate-limited links.

    unshare --map-root-user --net python benchmarks/hosts.py [--slower N] [GBIT ...]

The caller and the scheduler are on a third host. It needs iproute2 and nsenter. With --slower, the
GPUs and the links are slowed alike, so that a machine with few cores keeps up.
"""

import argparse
import logging
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import clusters
import dask
import emulation
import psutil
import scale_out
from distributed import Client, LocalCluster
from scale_out import Case

CALLER, HOSTS = "192.0.2.1", ["192.0.2.2", "192.0.2.3"]
QUERIES = 16 * clusters.BLOCK


def run(*commands, prefix=()):
    for command in commands:
        subprocess.run([*prefix, *command.split()], check=True)


def start(stack, *command, **options):
    process = stack.enter_context(subprocess.Popen(command, **options))
    stack.callback(process.terminate)
    return process


def add_host(stack, number, address):
    """Its link ends at the switch. Returns what runs a command there."""
    keeper = start(
        stack, "unshare", "--net", "sh", "-c", "echo; exec sleep 1d", stdout=subprocess.PIPE
    )
    keeper.stdout.readline()
    there = "nsenter", "--net", f"--target={keeper.pid}"
    run(f"ip link add port{number} type veth peer name uplink netns {keeper.pid}")
    run(f"ip link set port{number} master switch up")
    run("ip link set lo up", f"ip address add {address}/24 dev uplink", prefix=there)
    run("ip link set uplink up", prefix=there)
    return there


def limit(links, bits):
    for prefix, device in links:
        run(
            f"tc qdisc replace dev {device} root tbf rate {bits:.0f} burst 256k latency 0.1s",
            prefix=prefix,
        )


def measure(client, links, name, case, options):
    limit(links, 1e11)
    with scale_out.build(client, case, options.slower) as index:
        count = QUERIES // 2 if case.size > 1 else QUERIES
        Q, lazy = clusters.queries(count), clusters.on_workers(client, count)
        clusters.warm_up(index, partial(index.search, Q[: count // 4]), case.groups)
        spans = {
            len({*(w.rpartition(":")[0] for w in group)}) for group in index.status()["groups"]
        }
        ideal = count * case.size * emulation.SECONDS_A_QUERY * options.slower / case.workers
        searches = partial(index.search, Q), partial(clusters.search_lazily, client, index, lazy)
        cells = []
        for search in searches:  # The first lazy search is slower, on any link.
            search()
        for gbit in options.gbit:
            limit(links, gbit * 1e9 / options.slower)
            cells.append("; ".join(f"{ideal / clusters.seconds(each):.0%}" for each in searches))
        print(f"| {name} | {max(spans)} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("gbit", nargs="*", type=float, default=[10, 1, 0.25])
    parser.add_argument("--slower", type=float, default=1)
    options = parser.parse_args()
    if any(each.isup for each in psutil.net_if_stats().values()):
        parser.error("run it in a network namespace of its own")
    run("ip link set lo up", "ip link add switch type bridge", "ip link set switch up")
    run("ip link add uplink type veth peer name port0", "ip link set port0 master switch up")
    run(f"ip address add {CALLER}/24 dev uplink", "ip link set uplink up")
    where = {"host": CALLER, "dashboard_address": f"{CALLER}:0", "silence_logs": logging.ERROR}
    with (
        LocalCluster(n_workers=0, **where) as cluster,
        Client(cluster) as client,
        ExitStack() as stack,
    ):
        links = [((), "uplink"), ((), "port0")]
        for number, address in enumerate(HOSTS, 1):
            there = add_host(stack, number, address)
            links += (there, "uplink"), ((), f"port{number}")
            worker = "-m", "dask", "worker", cluster.scheduler_address, "--host", address
            sizes = "--nworkers", "2", "--nthreads", "2", "--no-dashboard"
            path = os.pathsep.join([str(Path(__file__).parent.resolve()), *sys.path])
            quiet = {"env": {**os.environ, "PYTHONPATH": path}, "stderr": subprocess.DEVNULL}
            start(stack, *there, sys.executable, *worker, *sizes, **quiet)
        client.wait_for_workers(4, timeout=120)
        print("Emulated efficiency with queries from NumPy; from a Dask array\n")
        print("| Index | Hosts in a group |", *(f"{gbit:g} Gbit/s |" for gbit in options.gbit))
        print("|---|--:|" + "--:|" * len(options.gbit))
        measure(client, links, "Fits one GPU", Case(4, 4), options)
        measure(client, links, "Needs two", Case(4, 2, size=8), options)
        with dask.config.set({"mgknn.cache-size": 0}):
            measure(client, links, "The same, with no cache", Case(4, 1, size=8), options)


if __name__ == "__main__":
    main()
