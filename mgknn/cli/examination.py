"""``mgknn doctor``: what is wrong here and on a cluster, and how to mend it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import click
from distributed import Client

from mgknn.arrays import Array
from mgknn.cluster.client.handle import call_catalog
from mgknn.cluster.protocol import checkup
from mgknn.cluster.protocol.checkup import Finding, Findings
from mgknn.cluster.protocol.dask_internals import support
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.index import Index
from mgknn.settings import Limits

Section = tuple[str, list[Finding]]


def report(sections: Iterator[Section]) -> int:
    """Print each as it comes, and count the problems."""
    problems = 0
    for place, findings in sections:
        click.echo(place)
        for finding in findings:
            click.echo(f"  {finding.label:4}  {finding.subject:8}  {finding.fact}")
            if remedy := finding.fix or finding.advice:
                click.echo(f"{'':18}Fix: {remedy}")
            problems += bool(finding.fix)
    return problems


def here() -> Iterator[Section]:
    found = checkup.examine()
    yield "This process", [compare(found.versions, found.versions), *found.checks]


def cluster(client: Client) -> Iterator[Section]:
    ours, everywhere = checkup.versions(), call_catalog(client, "examine", Limits.current())
    for place, found in everywhere.items():
        yield "Scheduler" if place == "scheduler" else f"Worker {place}", _findings(found, ours)

    def search(rows: Array, queries: Array, k: int) -> tuple[Array, str]:
        with Index.build(rows, client=client) as index:
            workers = index.status()["workers"].values()
            count = sum(worker["device"] is not None for worker in workers)
            return index.search(queries, k)[1], f"across {count} worker{'s' * (count != 1)}"

    empty = Finding("workers", "none", "Start some with `dask cuda worker` or `dask worker`.")
    yield "Cluster", [checkup.try_search(search) if len(everywhere) > 1 else empty]


def _findings(found: Findings | Fault, ours: Mapping[str, str]) -> list[Finding]:
    if isinstance(found, Findings):
        return [compare(found.versions, ours), *found.checks]
    if found.kind is Kind.RAISED:
        cause = found.gist
        return [Finding("mgknn", cause, f"Install mgknn {ours['mgknn']} there, and restart it.")]
    return [
        Finding("worker", found.kind.value, "Restart it, and check the scheduler's route to it.")
    ]


def compare(theirs: Mapping[str, str], ours: Mapping[str, str]) -> Finding:
    """Messages are pickles, so each package must agree in as much as those depend on."""
    places = {"python": 2, "numpy": 1}
    odd = [
        name
        for name, version in ours.items()
        if theirs.get(name, "").split(".")[: places.get(name)]
        != version.split(".")[: places.get(name)]
    ]
    fact = ", ".join(f"{name} {version}" for name, version in theirs.items())
    if not odd:
        return Finding("versions", fact)
    here = f"This process has {', '.join(f'{name} {ours[name]}' for name in odd)}"
    # The extras for GPUs and UCX pin Dask, and a plain install does not. Only graphs depend on it.
    if all(
        name in ("dask", "distributed") and all(map(support.is_tested, (ours[name], theirs[name])))
        for name in odd
    ):
        install = f'pip install "dask[distributed]=={theirs[odd[0]]}"'
        return Finding("versions", fact, advice=f"{here}. To pass Dask collections, {install}.")
    return Finding("versions", fact, f"{here}; install the same on both.")
