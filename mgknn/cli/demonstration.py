"""``mgknn demo``."""

from __future__ import annotations

import logging
import os
import signal
import time

import click
import dask.array as da
import numpy as np
from sklearn.datasets import load_digits

import mgknn
from mgknn.arrays import Array
from mgknn.cluster.worker import executor
from mgknn.search import driver

_K = 5
_TRAINING = 1400


def run(workers: int | None, device: str) -> None:
    X, y = load_digits(return_X_y=True)
    train, labels, test, truth = X[:_TRAINING], y[:_TRAINING], X[_TRAINING:], y[_TRAINING:]
    expected = _exhaustive(train, test)
    workers = workers or max(2, 0 if device == "cpu" else driver.gpu_count())
    click.echo(f"Starting {workers} workers...")
    with (
        mgknn.local_cluster(workers, device) as client,
        mgknn.KNeighborsClassifier(_K, client=client, device=device) as knn,
    ):
        knn.fit(da.from_array(train, chunks=(200, -1)), da.from_array(labels, chunks=200))
        right = int((knn.predict(test) == truth).sum())
        distances, positions = knn.kneighbors(test)
        status = knn.index_.status()
        for address, worker in status["workers"].items():
            paths = ", ".join(worker["answered"])
            click.echo(f"  {address}  {worker['device']}  ({paths} screen)")
        click.echo(f"Classified {right} of {len(test)} digits rightly ({right / len(test):.1%}).")
        _require(np.array_equal(positions, expected), "the neighbours of an exhaustive search")

        victim = status["shards"][0]["serving"][0]
        click.echo(f"Now {victim} segfaults in the middle of a query...")
        client.run(_segfault_in_next_search, workers=[victim])
        # The story is told below, from the index's own record.
        logging.disable(logging.WARNING)
        began = time.perf_counter()
        again = knn.kneighbors(test)
        seconds = time.perf_counter() - began
        for event in knn.index_.status()["events"]:
            click.echo(f"  {event['message']}")
        same = np.array_equal(again[0], distances) and np.array_equal(again[1], positions)
        _require(same, f"the same answer, bit for bit, in {seconds:.2f} s")
        client.wait_for_workers(workers, timeout=120)


def _exhaustive(rows: Array, queries: Array) -> Array:
    return np.array(
        [np.argsort(((rows - q) ** 2).sum(axis=1), kind="stable")[:_K] for q in queries]
    )


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise click.ClickException(f"FAILED: expected {what}.")
    click.echo(f"OK: {what}.")


def _segfault_in_next_search() -> None:
    def hook(phase: str) -> None:
        if phase == "search":
            os.kill(os.getpid(), signal.SIGSEGV)

    executor.hooks.append(hook)
