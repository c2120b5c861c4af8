"""The subcommands that change an index."""

from __future__ import annotations

import warnings

import click

from mgknn.cli.common import column_options, name_option, scheduler_option, where_option

_OUSTS = (
    "Writing to a folder loads its index, here or with --scheduler on a cluster, and ousts a "
    "cluster that serves it: that takes no more writes, and does not see these. Use --name instead."
)
_scheduler = scheduler_option("The cluster.  [default with --name: DASK_SCHEDULER_ADDRESS]")


@click.command(epilog=_OUSTS)
@click.argument("data")
@click.argument("index", required=False)
@name_option("Write to this published index, in place of INDEX.")
@column_options
@_scheduler
def upsert(
    data: str,
    index: str | None,
    name: str | None,
    columns: tuple[str, ...],
    id_column: str | None,
    attributes: tuple[str, ...],
    header: bool | None,
    scheduler: str | None,
) -> None:
    """Add the rows of DATA to the folder INDEX, in place of any that have their ids.

    DATA is as for build. The columns that the index knows are found by name; --attribute adds
    others. It is read and written in batches of 64 MiB. Each batch is atomic, but not the whole: a
    failure says how many rows were written. With ids, running it again is safe.

    \b
    Examples:
      mgknn upsert today.parquet products.index
      mgknn upsert today.csv --name products --attribute colour
    """
    from mgknn.cli import changes, sources

    with changes.target(index, name, scheduler) as to:
        table = sources.new_rows(data, to.header, to.shown, columns, id_column, attributes, header)
        version = changes.upsert(to, table.contents(to.header.metric))
    written = sources.summary(table, to.header)
    click.echo(f"Wrote {written} to {to.shown}, now at version {version}")


@click.command(epilog=_OUSTS)
@click.argument("index", required=False)
@name_option("Delete from this published index, in place of INDEX.")
@click.option("--id", "ids", multiple=True, metavar="ID", help="Repeat it for more.")
@click.option(
    "--ids-from",
    metavar="FILE",
    help="A .txt file with an id on each line, - for the standard input, or a data file.",
)
@click.option(
    "--id-column", metavar="NAME", help="Of that data file.  [default: the index's, else id]"
)
@where_option
@_scheduler
def delete(
    index: str | None,
    name: str | None,
    ids: tuple[str, ...],
    ids_from: str | None,
    id_column: str | None,
    where: tuple[str, ...],
    scheduler: str | None,
) -> None:
    """Remove rows from the folder INDEX, all in one atomic write.

    Those go that have the ids, or that pass --where; given both, those that do both. An index
    without ids goes by its positions.

    \b
    Examples:
      mgknn delete products.index --id A-17 --id A-18
      mgknn delete --name products --ids-from withdrawn.txt
      mgknn delete --name products --where 'stock == 0' --where 'seen < 2026-01-01'
    """
    from mgknn.cli import changes, conditions

    if not (ids or where or ids_from is not None):
        raise ValueError("Say which rows to delete, with --id, --ids-from or --where.")
    with changes.target(index, name, scheduler) as to:
        chosen = changes.ids_to_delete(to.header, ids, ids_from, id_column)
        test = conditions.parse(where, to.header.described)
        with to.open() as opened:
            count, version = opened.delete(chosen, where=test), opened.version
    if chosen and not where and count < len(chosen):
        warnings.warn(f"No row had {len(chosen) - count} of the {len(chosen)} ids.", stacklevel=1)
    click.echo(f"Deleted {count} row{'s' * (count != 1)} from {to.shown}, now at version {version}")
