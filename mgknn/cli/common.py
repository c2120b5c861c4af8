"""What the subcommands share: options, the connection, and how a failure ends."""

from __future__ import annotations

import functools
import signal
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

import click
import dask.config

from mgknn.errors import ClusterError
from mgknn.search.devices import CHOICES
from mgknn.search.metrics import Metric

if TYPE_CHECKING:
    from distributed import Client

    from mgknn.index.index import Index

#: Exit codes. Click itself gives 2 for a wrong option.
UNHEALTHY, BAD_INPUT, CLUSTER_FAILED, INTERRUPTED = 1, 2, 3, 130

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class Failure(click.ClickException):
    """Shown in one line: of a worker's traceback, only its beginning and its end."""

    def __init__(self, cause: object, code: int) -> None:
        lines = str(cause).strip().splitlines() or [type(cause).__name__]
        super().__init__(" ".join(lines[:1] + lines[1:][-1:]))
        self.exit_code = code  # type: ignore[misc]


class Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings(), _cleaning_up_when_terminated():
                warnings.showwarning = lambda text, *_: click.echo(f"Warning: {text}", err=True)
                return super().invoke(ctx)
        except click.UsageError as error:
            hint = f" See {error.ctx.command_path} --help." if error.ctx else ""
            raise Failure(" ".join(error.format_message().split()) + hint, BAD_INPUT) from error
        except ClusterError as error:
            raise Failure(error, CLUSTER_FAILED) from error
        except (ValueError, OSError, MemoryError) as error:
            raise Failure(error, BAD_INPUT) from error
        except KeyboardInterrupt:
            raise Failure("Interrupted.", INTERRUPTED) from None


@contextmanager
def _cleaning_up_when_terminated() -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(ValueError):  # Only the main thread has signals.
            usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, usual)
        yield


def scheduler_option(meaning: str) -> Decorator:
    return click.option("--scheduler", metavar="ADDRESS", help=meaning)


device_option = click.option(
    "--device", type=click.Choice(CHOICES), default="auto", show_default=True
)


def name_option(meaning: str) -> Decorator:
    return click.option("--name", help=meaning)


where_option = click.option(
    "--where",
    multiple=True,
    metavar="CONDITION",
    help="Such as 'price < 20' or 'brand in [a, b]', or JSON as in Python's where=. Repeat it for "
    "more that must hold too.",
)


def _all(*options: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda c, option: option(c), options[::-1], command)


column_options = _all(
    click.option(
        "--column",
        "columns",
        multiple=True,
        metavar="NAME",
        help="A column or array of the vectors; repeat it for more. [default: the one matrix "
        "or column of lists, else all but the ids and attributes]",
    ),
    click.option("--id-column", metavar="NAME", help="The column or array with your own ids."),
    click.option(
        "--attribute",
        "attributes",
        multiple=True,
        metavar="NAME",
        help="A column or array of the rows to filter by; repeat it for more.",
    ),
    click.option(
        "--header/--no-header",
        default=None,
        help="Whether the first line of each CSV file names its columns. Without names, they "
        "are 0, 1, ...  [default: told from the file]",
    ),
)
data_options = _all(
    click.option("--metric", help="euclidean (the default), cosine, inner_product, ..."),
    click.option("-p", type=float, help="The power of the minkowski metric."),
    column_options,
    scheduler_option("Work on this cluster, whose workers must see the files."),
)


def check_one(folder: str | None, name: str | None) -> None:
    if (folder is None) == (name is None):
        raise click.UsageError(
            "Give either the folder INDEX or --name.", click.get_current_context()
        )


def chosen_metric(name: str | None, p: float | None) -> Metric | None:
    if p is not None and name not in (None, "minkowski"):
        raise ValueError(f"-p goes with the minkowski metric, not with {name}.")
    if name is None and p is None:
        return None
    return Metric.resolve(name or "minkowski", 2 if p is None else p)


def configured_address() -> str | None:
    return dask.config.get("scheduler-address", None) or None


def required(address: str | None) -> str:
    if not (address := address or configured_address()):
        raise ValueError("Give the cluster's address with --scheduler or DASK_SCHEDULER_ADDRESS.")
    return address


@contextmanager
def connected(address: str | None) -> Iterator[Client | None]:
    if address is None:
        yield None
        return
    from mgknn.cluster.client import connect

    with connect.connect(address) as client:
        yield client


@contextmanager
def attached(name: str, address: str | None) -> Iterator[Index]:
    """What is published; of an estimator, its index."""
    from mgknn.index.publishing import attach

    with connected(required(address)) as client, attach(name, client=client) as handle:
        yield getattr(handle, "index_", handle)
