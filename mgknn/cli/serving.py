"""The subcommands that publish indexes, and that show them."""

from __future__ import annotations

import json

import click

import mgknn
from mgknn.cli import common
from mgknn.cli.common import connected, device_option, name_option, scheduler_option

_CLUSTER = "The cluster.  [default: DASK_SCHEDULER_ADDRESS]"


@click.command()
@click.argument("index")
@click.option("--name", required=True, help="What clients attach to.")
@scheduler_option(_CLUSTER)
@device_option
@click.option("--replicas", type=click.IntRange(min=1), default=2, show_default=True)
@click.option(
    "--writable",
    is_flag=True,
    help="Take writes, and commit them to INDEX. It ousts whoever writes to that folder now.",
)
def serve(
    index: str, name: str, scheduler: str | None, device: str, replicas: int, writable: bool
) -> None:
    """Load the saved INDEX on a cluster and publish it, then exit.

    It replaces whatever has the name, in one step. To have it back after the scheduler restarts,
    list it in the scheduler's mgknn.serve setting.

    \b
    Examples:
      mgknn serve /data/products.index --name products --scheduler tls://head:8786
      mgknn serve /data/products.index --name products --writable
    """
    from mgknn.cli.overview import after_restart, differences
    from mgknn.cluster.client.handle import call_catalog
    from mgknn.cluster.protocol.catalog_keys import check_name

    check_name(name)
    with (
        connected(common.required(scheduler)) as client,
        mgknn.load(
            index, writable=writable, client=client, device=device, replicas=replicas
        ) as loaded,
    ):
        assert client is not None
        old = call_catalog(client, "overview")["indexes"].get(name, {})
        loaded.publish(name)
        new = call_catalog(client, "overview")["indexes"].get(name, {})
    click.echo(f"Serving {index} as {name!r}{', for writing' * writable}")
    if changes := "; ".join(differences(old, new)):
        click.echo(f"Warning: {name!r} has changed for its clients: {changes}.", err=True)
    if note := after_restart(new):
        click.echo(f"Warning: {note}", err=True)


@click.command()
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


@click.command()
@click.argument("name")
@scheduler_option(_CLUSTER)
def unpublish(name: str, scheduler: str | None) -> None:
    """Stop serving NAME, and free its memory. Its folder stays.

    \b
    Example:
      mgknn unpublish products --scheduler tls://head:8786
    """
    from mgknn.cluster.client.handle import call_catalog

    with connected(common.required(scheduler)) as client:
        assert client is not None
        old = call_catalog(client, "overview")["indexes"].get(name, {})
        mgknn.unpublish(name, client=client)
    click.echo(f"Unpublished {name!r}")
    if folder := old.get("folder_after_restart"):
        click.echo(
            f"Warning: A restart of the scheduler brings back {folder}, which its setting "
            "mgknn.serve names.",
            err=True,
        )


@click.command()
@click.argument("index", required=False)
@name_option("Show this published index, in place of INDEX.")
@scheduler_option(_CLUSTER)
@click.option("--json", "as_json", is_flag=True, help="Print it as JSON.")
def info(index: str | None, name: str | None, scheduler: str | None, as_json: bool) -> None:
    """Show what the folder INDEX holds: its rows, ids, attributes and version.

    It reads no rows, and changes nothing.

    \b
    Examples:
      mgknn info products.index
      mgknn info --name products --json
    """
    from mgknn.cli import facts

    common.check_one(index, name)
    found = facts.of_name(str(name), scheduler) if index is None else facts.of_folder(index)
    click.echo(json.dumps(found, indent=2) if as_json else facts.describe(found))
