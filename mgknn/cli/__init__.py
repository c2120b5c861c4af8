"""The ``mgknn`` command. Each subcommand imports what it needs, so that ``--help`` is quick."""

from __future__ import annotations

import json

import click

import mgknn
from mgknn.cli import common, http
from mgknn.cli.common import connected, data_options, device_option, scheduler_option

_CLUSTER = "The cluster.  [default: DASK_SCHEDULER_ADDRESS]"


@click.group(cls=common.Group)
@click.version_option(mgknn.__version__)
def main() -> None:
    """Exact k-nearest-neighbour search across many GPUs, on Dask.

    \b
    Exit codes:
      0  success
      1  status or doctor found a problem
      2  a wrong option, or a file that cannot be read or written
      3  the cluster could not be reached, or failed

    For a tls:// cluster, set DASK_CONFIG to its client.yaml.
    """


main.add_command(http.http)


@main.command()
@click.option("--workers", type=click.IntRange(min=1), help="[default: one a GPU, at least 2]")
@device_option
def demo(workers: int | None, device: str) -> None:
    """Classify handwritten digits on a local cluster, and survive a segfault.

    \b
    Example:
      mgknn demo --workers 4
    """
    from mgknn.cli.demonstration import run

    run(workers, device)


@main.command()
@click.argument("data")
@click.argument("index")
@data_options
def build(
    data: str,
    index: str,
    metric: str | None,
    p: float | None,
    columns: tuple[str, ...],
    id_column: str | None,
    header: bool | None,
    scheduler: str | None,
) -> None:
    """Save DATA as an index in the folder INDEX.

    DATA is a file, a folder or a pattern in quotes. It need not fit in memory. Both may be URLs,
    such as s3://bucket/key. A file's suffix tells its format:

    \b
      Tables    .parquet  .arrow  .feather  .csv  .tsv  .jsonl
      Arrays    .npz  .safetensors  .hdf5  .h5  .zarr
      A matrix  .npy  .fvecs  .ivecs  .bvecs  .fbin  .u8bin  .i8bin
      Words     .txt  .vec  (GloVe, word2vec and fastText)

    \b
    Examples:
      mgknn build embeddings/ products.index --metric cosine --id-column sku
      mgknn build 'parts/*.npy' base.index --scheduler tls://head:8786
    """
    from mgknn.cli import sources
    from mgknn.cluster.client import files
    from mgknn.deadline import Deadline
    from mgknn.storage import draft
    from mgknn.storage.folder import Folder, absolute

    table, folder = sources.data(data, columns, id_column, header), Folder(absolute(index))
    contents = table.contents(common.chosen_metric(metric, p) or sources.EUCLIDEAN)
    n_rows, monitor = contents.header.described.n_rows, Deadline(None)
    with connected(scheduler) as client:
        if client:
            files.convert(client, contents, folder, monitor)
        else:
            blocks = contents.excerpt(0, n_rows).blocks(monitor)
            draft.save(folder, contents.header, lambda to: to.write(blocks, 0, monitor))
    click.echo(f"Saved {sources.summary(table)} to {folder.url}")


@main.command()
@click.argument("data_or_index")
@click.argument("queries")
@click.option("-k", type=click.IntRange(min=1), default=10, show_default=True, help="Neighbours.")
@click.option(
    "-o", "--output", required=True, metavar="RESULT", help="A .parquet, .csv or .npz file."
)
@data_options
@device_option
def search(
    data_or_index: str,
    queries: str,
    k: int,
    output: str,
    metric: str | None,
    p: float | None,
    columns: tuple[str, ...],
    id_column: str | None,
    header: bool | None,
    scheduler: str | None,
    device: str,
) -> None:
    """Find the nearest rows to each of QUERIES.

    The inputs are as for build, and neither need fit in memory. A Parquet or CSV result has one
    row a neighbour: query, query_id, rank, position, id, distance. An .npz has one row a query in
    distances, positions, ids and query_ids. Ids appear where the inputs have them. Queries,
    ranks and positions count from 0. For inner_product, a distance is the product.

    \b
    Examples:
      mgknn search base.npy queries.npy -k 100 -o result.npz
      mgknn search products.index new.parquet -o similar.csv
      mgknn search sift.hdf5 sift.hdf5 -o result.npz    # test among train
    """
    from mgknn.cli import results, searching, sources
    from mgknn.storage.folder import absolute

    chosen, url = common.chosen_metric(metric, p), absolute(output)
    rows, table = sources.rows_and_queries(
        data_or_index, queries, chosen, columns, id_column, header
    )
    sources.check_apart(url, rows, asked := table.contents(rows.header.metric))
    with connected(scheduler) as client:
        results.write(url, searching.batches(rows, asked, k, client, device))
    click.echo(f"Wrote {k} neighbours for each of {sources.summary(table)} to {url}")


@main.command()
@click.argument("index")
@click.option("--name", required=True, help="What clients attach to.")
@scheduler_option(_CLUSTER)
@device_option
@click.option("--replicas", type=click.IntRange(min=1), default=2, show_default=True)
def serve(index: str, name: str, scheduler: str | None, device: str, replicas: int) -> None:
    """Load the saved INDEX on a cluster and publish it, then exit.

    It replaces whatever has the name, in one step. To have it back after the scheduler restarts,
    list it in the scheduler's mgknn.serve setting.

    \b
    Example:
      mgknn serve /data/products.index --name products --scheduler tls://head:8786
    """
    from mgknn.cli.overview import after_restart, differences
    from mgknn.cluster.client.handle import call_catalog
    from mgknn.cluster.protocol.catalog_keys import check_name

    check_name(name)
    with (
        connected(common.required(scheduler)) as client,
        mgknn.load(index, client=client, device=device, replicas=replicas) as loaded,
    ):
        assert client is not None
        old = call_catalog(client, "overview")["indexes"].get(name, {})
        loaded.publish(name)
        new = call_catalog(client, "overview")["indexes"].get(name, {})
    click.echo(f"Serving {index} as {name!r}")
    if changes := "; ".join(differences(old, new)):
        click.echo(f"Warning: {name!r} has changed for its clients: {changes}.", err=True)
    if note := after_restart(new):
        click.echo(f"Warning: {note}", err=True)


@main.command()
@click.argument("names", nargs=-1)
@scheduler_option(_CLUSTER)
@click.option("--json", "as_json", is_flag=True, help="Print every detail, as JSON.")
def status(names: tuple[str, ...], scheduler: str | None, as_json: bool) -> None:
    """Show the published indexes, or those in NAMES.

    It exits with 1 if one of them is missing, still loading or unable to answer, so it serves as a
    readiness probe.

    \b
    Examples:
      mgknn status --scheduler tls://head:8786
      mgknn status products --json
    """
    from mgknn.cli.overview import can_answer, describe
    from mgknn.cluster.client.handle import call_catalog

    with connected(common.required(scheduler)) as client:
        assert client is not None
        overview = call_catalog(client, "overview")
    if names:
        absent = {"state": "missing", "reason": "Nothing is published under this name."}
        overview["indexes"] = {name: overview["indexes"].get(name, absent) for name in names}
    click.echo(json.dumps(overview, indent=2) if as_json else describe(overview))
    if failing := [name for name, index in overview["indexes"].items() if not can_answer(index)]:
        raise common.Failure(
            f"Unable to answer: {', '.join(map(repr, failing))}.", common.UNHEALTHY
        )


@main.command()
@scheduler_option("Examine this cluster too.  [default: DASK_SCHEDULER_ADDRESS]")
def doctor(scheduler: str | None) -> None:
    """Check GPUs, CuPy, UCX, NCCL and versions, and try a small search.

    \b
    Examples:
      mgknn doctor
      mgknn doctor --scheduler tls://head:8786
    """
    from mgknn.cli import examination

    problems = examination.report(examination.here())
    with connected(scheduler or common.configured_address()) as client:
        problems += examination.report(examination.cluster(client)) if client else 0
    if problems:
        raise common.Failure(f"Found {problems} problem{'s' * (problems > 1)}.", common.UNHEALTHY)
