"""What each of three NCCL ranks holds between generations, while one of them keeps raising.

    python -m tests.exchange.leaks {join,exchange} COUNT [--device gpu]

On the CPU it uses the fake binding, and so shows only what mgknn itself keeps.
"""

import argparse
import logging
import tempfile
import time
from contextlib import closing

import dask
import psutil

from tests.exchange.test_groups import generation
from tests.faults import footprint, injection
from tests.faults.problem import Problem
from tests.soak import NO_HISTORIES
from tests.support import addresses, plain_cluster, wait_until


def held():
    return footprint.measure() | {"threads": psutil.Process().num_threads()}


def show(client, moment):
    for rank, (_, figures) in enumerate(sorted(client.run(held).items())):
        print(f"{moment}, rank {rank}: {figures}", flush=True)


def dissolve(client):
    client.run(injection.dissolve_group)
    time.sleep(1.5)  # For the ranks to leave.


def run(client, problem, folder, phase, count):
    model = problem.fit(client)
    generation(client, problem, model)
    show(client, "in a generation")
    dissolve(client)
    show(client, "before any failure")
    for number in range(1, count + 1):
        trap = injection.Trap(client, folder, phase, injection.exception, addresses(client)[1:2])
        wait_until(lambda: problem.check(model) or trap.sprung)  # noqa: B023
        injection.restore(client)
        generation(client, problem, model)
        dissolve(client)
        show(client, f"after {number}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("phase", choices=["join", "exchange"])
    parser.add_argument("count", type=int, help="of failures")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    with (
        dask.config.set({"mgknn.stall-timeout": "6s", "mgknn.cache-size": 0, **NO_HISTORIES}),
        plain_cluster(3, {"cpu": "fake-nccl", "gpu": "nccl"}[options.device]) as client,
        closing(Problem(options.device)) as problem,
        tempfile.TemporaryDirectory() as folder,
    ):
        run(client, problem, folder, options.phase, options.count)


if __name__ == "__main__":
    main()
