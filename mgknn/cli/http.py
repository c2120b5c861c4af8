"""``mgknn http``."""

from __future__ import annotations

import importlib.util
import logging
import os
from contextlib import nullcontext

import click
import dask.config
from dask.utils import parse_bytes

from mgknn.cli.common import device_option, scheduler_option

_FILE = click.Path(exists=True, dir_okay=False)


@click.command()
@click.argument("folder")
@scheduler_option("Keep the collections on this cluster, whose machines must see FOLDER.")
@click.option("--host", default="127.0.0.1", show_default=True, help="Any other needs an API key.")
@click.option("--port", type=click.IntRange(0, 65535), default=6333, show_default=True)
@click.option("--share-port", is_flag=True, help="Let several processes take turns on the port.")
@click.option("--tls-cert", type=_FILE, help="A certificate in PEM, for HTTPS.")
@click.option("--tls-key", type=_FILE, help="Its private key.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 86_400, min_open=True),
    default=60,
    show_default=True,
    help="Seconds that a request may take.",
)
@click.option("--max-body", default="32MiB", show_default=True, metavar="SIZE")
@click.option(
    "--max-requests",
    type=click.IntRange(min=1),
    default=1024,
    show_default=True,
    help="Under way at once.",
)
@device_option
def http(
    folder: str,
    scheduler: str | None,
    host: str,
    port: int,
    share_port: bool,
    tls_cert: str | None,
    tls_key: str | None,
    timeout: float,
    max_body: str,
    max_requests: int,
    device: str,
) -> None:
    """Serve the collections in FOLDER through Qdrant's REST interface.

    With MGKNN_API_KEY or MGKNN_READ_ONLY_API_KEY set, clients must send one of those keys. It runs
    until SIGTERM or Ctrl-C, and then finishes the requests under way.

    \b
    Examples:
      mgknn http /data/collections
      mgknn http /data/collections --scheduler tls://head:8786 --host 0.0.0.0
    """
    if not all(map(importlib.util.find_spec, ["httptools", "msgspec", "starlette", "uvicorn"])):
        raise ValueError("This command needs mgknn's http extra: pip install '.[http]' in a clone.")
    if bool(tls_cert) != bool(tls_key):
        raise ValueError("--tls-cert and --tls-key go together.")
    if share_port and not scheduler:
        raise ValueError("--share-port needs --scheduler: without one, a folder has one server.")
    from mgknn.http import server
    from mgknn.http.api.application import application
    from mgknn.http.api.guards import Admission, Keys
    from mgknn.http.collections import catalog
    from mgknn.http.collections.places import Here, OnCluster
    from mgknn.http.collections.registry import Registry
    from mgknn.search import devices
    from mgknn.storage.folder import Folder, absolute

    keys = Keys(os.environ.get("MGKNN_API_KEY"), os.environ.get("MGKNN_READ_ONLY_API_KEY"))
    admission, root = Admission(max_requests, parse_bytes(max_body)), Folder(absolute(folder))
    alone = server.alone_in(root) if root.is_local and not scheduler else nullcontext()
    # These come first, so that a second start by mistake ousts no writer.
    with server.listen(host, port, bool(keys), share_port) as listener, alone:
        catalog.read(root)
        if not scheduler:
            devices.select(device)
        place = OnCluster(root, device, scheduler, timeout) if scheduler else Here(root, device)
        logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
        logging.getLogger("mgknn").setLevel(logging.INFO)
        with dask.config.set({"mgknn.progress": False}):
            served = application(Registry(place), keys, admission, timeout)
            server.run(server.configured(served, timeout, tls_cert, tls_key), listener)
