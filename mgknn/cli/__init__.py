"""The ``mgknn`` command."""

from __future__ import annotations

import click

import mgknn
from mgknn.search.devices import CHOICES


@click.group()
@click.version_option(mgknn.__version__)
def main() -> None:
    """Exact k-nearest-neighbour search across many GPUs, on Dask."""


@main.command()
@click.option("--workers", type=click.IntRange(min=1), help="[default: one a GPU, at least 2]")
@click.option("--device", type=click.Choice(CHOICES), default="auto", show_default=True)
def demo(workers: int | None, device: str) -> None:
    """Classify handwritten digits on a local cluster, and survive a segfault."""
    from mgknn.cli.demonstration import run

    try:
        run(workers, device)
    except (ValueError, mgknn.ClusterError) as error:
        raise click.ClickException(str(error)) from error
