"""What the subcommands share: options, the connection, and how a failure ends."""

from __future__ import annotations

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


def data_options(command: Callable[..., Any]) -> Callable[..., Any]:
    options = [
        click.option("--metric", help="euclidean (the default), cosine, inner_product, ..."),
        click.option("-p", type=float, help="The power of the minkowski metric."),
        click.option(
            "--column",
            "columns",
            multiple=True,
            metavar="NAME",
            help="A column or array of the vectors; repeat it for more. [default: the one matrix "
            "or column of lists, else all but the ids]",
        ),
        click.option("--id-column", metavar="NAME", help="The column or array with your own ids."),
        click.option(
            "--header/--no-header",
            default=None,
            help="Whether the first line of each CSV file names its columns. Without names, they "
            "are 0, 1, ...  [default: told from the file]",
        ),
        scheduler_option("Work on this cluster, whose workers must see the files."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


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
