"""Using the names under which a cluster keeps indexes."""

from __future__ import annotations

from typing import Any

from distributed import Client

from mgknn.cluster.client import connect
from mgknn.cluster.client.handle import RemoteShards, call_catalog
from mgknn.cluster.client.subscription import Subscription
from mgknn.cluster.protocol.catalog_keys import check_name
from mgknn.deadline import Deadline
from mgknn.docstrings import filled
from mgknn.index import attached
from mgknn.search import devices
from mgknn.storage.folder import absolute


@filled
def attach(name: str, *, client: Any = None, timeout: float | None = None) -> Any:
    """Get a handle on what is published as `name`.

    It follows the name: each call uses whatever has it when the call begins, and nothing else.
    Closing it leaves the index published.

    Parameters
    ----------
    name : str
        As given to ``publish`` or ``mgknn serve``.
    {current client}
    timeout : float, optional
        Seconds that this call, and each later one, may take.

    Returns
    -------
    Index or fitted estimator
        The kind that was published. No rows come to this process.

    Raises
    ------
    ValueError
        If nothing has the name, or there is no client.
    {cluster error}

    See Also
    --------
    Index.publish : Give an index a name.
    published : List the names.

    Notes
    -----
    A pickle of the handle holds the rows that have the name just then, and follows nothing.

    Examples
    --------
    >>> import mgknn
    >>> client = mgknn.local_cluster(2)  # doctest: +SKIP
    >>> mgknn.Index.build([[0], [5]], client=client).publish("points")
    >>> index = mgknn.attach("points", client=client)
    >>> index.search([[4]], k=1)[0]
    array([[1.]])
    >>> mgknn.Index.build([[0], [4]], client=client).publish("points")
    >>> index.search([[4]], k=1)[0]
    array([[0.]])
    >>> mgknn.unpublish("points", client=client)
    """
    check_name(name)
    client = client if isinstance(client, str) else _cluster(client)
    return attached.follow(Subscription(client, name), client, timeout)


@filled
def published(*, client: Any = None) -> list[str]:
    """List the names that can be attached.

    Parameters
    ----------
    {current client}

    Returns
    -------
    list of str
        Sorted.

    Raises
    ------
    ValueError
        If there is no client.
    ClusterError
        If the scheduler cannot be reached.

    See Also
    --------
    attach : Use one of them.
    unpublish : Withdraw one.

    Examples
    --------
    >>> import mgknn
    >>> client = mgknn.local_cluster(2)  # doctest: +SKIP
    >>> mgknn.Index.build([[0], [5]], client=client).publish("points")
    >>> "points" in mgknn.published(client=client)
    True
    >>> mgknn.unpublish("points", client=client)
    """
    return list(call_catalog(_cluster(client), "published"))


@filled
def unpublish(name: str, *, client: Any = None) -> None:
    """Withdraw a name.

    The index is freed once the calls under way have ended and its publisher's handle has gone.

    Parameters
    ----------
    name : str
        As given to ``publish`` or ``mgknn serve``.
    {current client}

    Raises
    ------
    ValueError
        If nothing has the name, or there is no client.
    ClusterError
        If the scheduler cannot be reached.

    See Also
    --------
    Index.publish : Give an index a name.
    published : List the names.

    Examples
    --------
    >>> import mgknn
    >>> client = mgknn.local_cluster(2)  # doctest: +SKIP
    >>> mgknn.Index.build([[0], [5]], client=client).publish("points")
    >>> mgknn.unpublish("points", client=client)
    >>> "points" in mgknn.published(client=client)
    False
    """
    check_name(name)
    call_catalog(_cluster(client), "unpublish", name)


def serve_folder(
    name: str, folder: object, *, client: Any, device: str = "auto", timeout: float | None = None
) -> None:
    """Have the scheduler open a folder for writing and publish it, unless it has done so."""
    check_name(name)
    devices.check_choice(device)
    cluster = connect.resolve(client, deadline := Deadline(timeout))
    assert cluster is not None
    request = name, absolute(folder), device
    if error := RemoteShards(cluster, deadline).call_catalog("serve", *request, deadline=deadline):
        raise error


def _cluster(client: Any) -> Client:
    if (found := connect.resolve(client, use_current=True)) is None:
        raise ValueError(
            "Published indexes live on a cluster, but there is no current Dask client. Pass "
            "client=, with a Client or a scheduler's address."
        )
    return found
