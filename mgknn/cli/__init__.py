"""The ``mgknn`` command. Each subcommand imports what it needs, so that ``--help`` is quick."""

from __future__ import annotations

from typing import Any

import click

import mgknn
from mgknn.cli import common, http, serving, writing
from mgknn.cli.common import connected, data_options, device_option, scheduler_option

#: How often a search starts again because a writer replaced the files that it was reading.
_RESTARTS = 3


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
main.add_command(writing.upsert)
main.add_command(writing.delete)
main.add_command(serving.serve)
main.add_command(serving.unpublish)
main.add_command(serving.status)
main.add_command(serving.info)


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
    attributes: tuple[str, ...],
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

    Building over an index replaces it, and ousts a cluster that writes to it.

    \b
    Examples:
      mgknn build embeddings/ products.index --metric cosine --id-column sku
      mgknn build shop.csv shop.index --id-column sku --attribute price
      mgknn build 'parts/*.npy' base.index --scheduler tls://head:8786
    """
    from mgknn.cli import sources
    from mgknn.cluster.client import files
    from mgknn.deadline import Deadline
    from mgknn.storage import draft
    from mgknn.storage.folder import Folder, absolute

    table = sources.data(data, columns, id_column, header, attributes)
    folder = Folder(absolute(index))
    contents = table.as_index(common.chosen_metric(metric, p) or sources.EUCLIDEAN)
    n_rows, monitor = contents.header.described.n_rows, Deadline(None)
    with connected(scheduler) as client:
        if client:
            files.convert(client, contents, folder, monitor)
        else:
            blocks = contents.excerpt(0, n_rows).blocks(monitor)
            draft.save(folder, contents.header, lambda to: to.write(blocks, 0, monitor))
    click.echo(f"Saved {sources.summary(table, contents.header)} to {folder.url}")


@main.command()
@click.argument("inputs", nargs=-1, metavar="[DATA_OR_INDEX] QUERIES")
@click.option("-k", type=click.IntRange(min=1), default=10, show_default=True, help="Neighbours.")
@click.option(
    "-o", "--output", required=True, metavar="RESULT", help="A .parquet, .csv or .npz file."
)
@common.name_option("Search this published index, in place of DATA_OR_INDEX.")
@common.where_option
@data_options
@device_option
def search(
    inputs: tuple[str, ...],
    k: int,
    output: str,
    name: str | None,
    where: tuple[str, ...],
    metric: str | None,
    p: float | None,
    columns: tuple[str, ...],
    id_column: str | None,
    attributes: tuple[str, ...],
    header: bool | None,
    scheduler: str | None,
    device: str,
) -> None:
    """Find the nearest rows to each of QUERIES.

    The inputs are as for build, and neither need fit in memory. A Parquet or CSV result has one
    row a neighbour: query, query_id, rank, position, id, distance. An .npz has one row a query in
    distances, positions, ids and query_ids. Ids appear where the inputs have them. Queries,
    ranks and positions count from 0. For inner_product, a distance is the product.

    If fewer than k rows pass --where, or are left in an index that was written to, a table has only
    those, and an .npz is padded with the position -1 and the distance inf.

    \b
    Examples:
      mgknn search base.npy queries.npy -k 100 -o result.npz
      mgknn search products.index new.parquet -o similar.csv
      mgknn search --name products new.parquet --where 'price < 20' -o cheap.csv
      mgknn search sift.hdf5 sift.hdf5 -o result.npz    # test among train
    """
    from mgknn.cli import conditions, results, searching, sources
    from mgknn.storage.folder import absolute

    if len(inputs) != (2 if name is None else 1):
        usage = "Give DATA_OR_INDEX and QUERIES, or else --name and QUERIES."
        raise click.UsageError(usage, click.get_current_context())
    if attributes and (name is not None or sources.is_index(inputs[0])):
        usage = "--attribute is for a data file. An index has its attributes already."
        raise click.UsageError(usage, click.get_current_context())
    chosen, url = common.chosen_metric(metric, p), absolute(output)

    def job(rows: Any, table: Any) -> searching.SearchJob:
        sources.check_apart(url, asked := table.contents(rows.metric))
        return searching.SearchJob(asked, k, conditions.parse(where, rows.described))

    if name is not None:
        with common.attached(name, scheduler) as index, index._frozen() as fixed:
            sources.check_metric(rows := fixed._header(), chosen, repr(name))
            table = sources.queries(inputs[0], rows, repr(name), columns, id_column, header)
            results.write(url, (asked := job(rows, table)).in_index(fixed, repr(name)))
    else:
        options = chosen, columns, id_column, header, attributes
        for restarts in range(_RESTARTS + 1):
            files, table = sources.rows_and_queries(inputs[0], inputs[1], *options)
            sources.check_apart(url, files)
            asked = job(rows := files.header, table)
            try:
                with connected(scheduler) as client:
                    results.write(url, asked.in_files(files, client, device))
                break
            except ValueError:
                if restarts == _RESTARTS or not sources.has_changed(files):
                    raise
    count = f"{'up to ' * asked.may_fall_short(rows)}{k}"
    click.echo(f"Wrote {count} neighbours for each of {sources.summary(table, rows)} to {url}")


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
