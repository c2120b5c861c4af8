"""Using the names under which a cluster keeps indexes."""

from __future__ import annotations

from typing import Any

from distributed import Client

from mgknn.cluster.client import connect
from mgknn.cluster.client.handle import call_catalog
from mgknn.cluster.client.subscription import Subscription
from mgknn.cluster.protocol.messages import check_name
from mgknn.index import attached


def attach(name: str, *, client: Any = None, timeout: float | None = None) -> Any:
    """A handle on what is published as `name`.

    It follows the name: each call uses whatever has it when the call begins, and nothing else.
    Closing it leaves the index published.

    Parameters
    ----------
    name : str
    client : distributed.Client or scheduler address, optional
        By default, the current client.
    timeout : float, optional
        Seconds that this call, and each later one, may take.

    Returns
    -------
    Index or fitted estimator
        The kind that was published.
    """
    check_name(name)
    client = client if isinstance(client, str) else _cluster(client)
    return attached.follow(Subscription(client, name), client, timeout)


def published(*, client: Any = None) -> list[str]:
    """The names that can be attached, sorted. `client` is as for `attach`."""
    return list(call_catalog(_cluster(client), "published"))


def unpublish(name: str, *, client: Any = None) -> None:
    """Withdraw a name. `client` is as for `attach`.

    The index is freed once the calls under way have ended and its publisher's handle has gone.
    """
    check_name(name)
    call_catalog(_cluster(client), "unpublish", name)


def _cluster(client: Any) -> Client:
    if (found := connect.resolve(client, use_current=True)) is None:
        raise ValueError(
            "Published indexes live on a cluster, but there is no current Dask client. Pass "
            "client=, with a Client or a scheduler's address."
        )
    return found
