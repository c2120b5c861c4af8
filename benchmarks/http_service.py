"""Time the HTTP service, searching in its own process and through a cluster of one worker.

    python benchmarks/http_service.py [--rows ROWS.npy]
    python benchmarks/http_service.py --device cpu --size 20000 --processes 2 --batch 512

The collection has the rows in ROWS.npy, or else 2²⁰ Gaussian ones of 384, under the cosine metric,
each with a payload of three keys. The clients send prepared bytes, so that they cost little.
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
from clusters import seconds as timed

import mgknn
from mgknn.http.collections import catalog
from mgknn.http.collections.places import published_name
from mgknn.http.ids import Ids
from mgknn.http.payloads import derived
from mgknn.storage.folder import Folder

POINTS, UPSERT, GENERATORS = "/collections/R/points", 1000, 4


def payloads(ids):
    return [{"title": f"passage {n}", "shop": n % 1000, "price": n % 997 / 8} for n in ids]


def columns(ids):
    table = derived.table([*map(json.dumps, payloads(ids))], (), sys.maxsize)
    return table.append_column("id", pa.array(map(Ids().encode, ids), pa.string()))


def request(line, *body):
    length = sum(map(len, body))
    head = f"{line} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n".encode()
    return [head + b"".join(body)] if length < 2**16 else [head, *body]


def single_queries(Q, _):
    bodies = (msgspec.json.encode({"query": q, "with_payload": True}) for q in Q[:256].tolist())
    return itertools.cycle([request(f"POST {POINTS}/query", body) for body in bodies])


def arrow_batches(Q, _):
    table = pa.table({"vector": pa.FixedSizeListArray.from_arrays(Q.ravel(), Q.shape[1])})
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return itertools.repeat(request(f"POST {POINTS}/query/arrow", sink.getvalue().to_pybytes()))


def upserts(Q, first_id):
    """Of new points, with numbers of 17 digits as Python's clients send them."""
    rest = {"vectors": np.resize(Q, (UPSERT, Q.shape[1])).tolist()}
    tail = msgspec.json.encode(rest | {"payloads": payloads(range(UPSERT))})[1:] + b"}"
    ids = (msgspec.json.encode([*range(n, n + UPSERT)]) for n in itertools.count(first_id, UPSERT))
    return (request(f"PUT {POINTS}", b'{"batch":{"ids":%s,' % each, tail) for each in ids)


async def converse(port, requests, start, stop):
    """The times of the requests that ended between `start` and `stop`. Those before warm up."""
    loop, times, buffer = asyncio.get_running_loop(), [], bytearray(2**20)
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setblocking(False)
        while (began := time.monotonic()) < stop:
            for piece in next(requests):
                await loop.sock_sendall(connection, piece)
            reply = await loop.sock_recv(connection, 2**16)
            if not reply.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(reply + await loop.sock_recv(connection, 2**16))
            left = int(re.search(rb"content-length: (\d+)", reply)[1])
            left -= len(reply.partition(b"\r\n\r\n")[2])
            while left:
                left -= await loop.sock_recv_into(connection, buffer) or sys.exit("No reply")
            if start <= (ended := time.monotonic()) <= stop:
                times.append(ended - began)
    return times


def generate(kind, Q, ports, barrier, seconds):
    async def run(start):
        talks = (converse(port, requests, start, start + seconds) for port in ports)
        return [*itertools.chain(*await asyncio.gather(*talks))]

    requests = kind(Q, uuid.uuid4().int >> 66)
    barrier.wait()
    return asyncio.run(run(time.monotonic() + seconds / 4))


def report(place, ports, index, Q, pool, manager, options):
    def load(kind, n_connections, queries=Q[:UPSERT]):
        """Requests a second, and each one's milliseconds. Each server gets as many connections."""
        spread = [ports[n % len(ports)] for n in range(n_connections)]
        shares = np.array_split(spread, min(GENERATORS, n_connections))
        rest = manager.Barrier(len(shares)), options.seconds
        calls = [pool.submit(generate, kind, queries, share.tolist(), *rest) for share in shares]
        times = 1e3 * np.concatenate([call.result() for call in calls])
        return len(times) / options.seconds, times

    def python_rate(return_ids):
        search = partial(index.search, np.tile(Q, (4, 1)), return_ids=return_ids)
        return 4 * len(Q) / timed(search, 3)

    say = partial(print, f"{place}:", flush=True)
    say(f"one query with payloads, median {np.median(load(single_queries, 1)[1]):.2f} ms")
    rate, times = load(single_queries, options.connections)
    p99 = np.percentile(times, 99)
    say(f"{options.connections} connections, {rate:,.0f} a second, p99 {p99:.1f} ms")
    rate, with_ids, without = (
        load(arrow_batches, 8, Q)[0] * len(Q),
        *map(python_rate, [True, False]),
    )
    say(
        f"Arrow on 8 connections, {rate:,.0f} queries a second: {rate / with_ids:.0%} of Python's "
        f"{with_ids:,.0f} with ids, and {rate / without:.0%} of its {without:,.0f} without"
    )
    for count in 1, 4:
        say(
            f"upserts on {count} connections, {load(upserts, count)[0] * UPSERT:,.0f} rows a second"
        )


@contextmanager
def server(folder, *options):
    """Gives a function that waits until it has answered queries, and returns its port."""

    def ready(Q):
        while not (found := re.search(r"Listening on (\S+:(\d+))\n", log.read_text())):
            time.sleep(0.05) if process.poll() is None else sys.exit(log.read_text())
        for count in 1, 4, 16, 64, 256:  # Each size may have a kernel to compile.
            body = msgspec.json.encode({"searches": [{"query": q} for q in Q[:count].tolist()]})
            direct.open(f"{found[1]}{POINTS}/query/batch", body).close()
        return int(found[2])

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    command = [sys.executable, "-m", "mgknn", "http", folder, "--port", "0", *options]
    env = {name: value for name, value in os.environ.items() if not name.endswith("API_KEY")}
    with (log := folder.parent / f"{uuid.uuid4().hex}.log").open("w") as file:
        process = subprocess.Popen(command, stderr=file, env=env)
    try:
        yield ready
    finally:
        process.kill()
        process.wait()


def rows_and_queries(options):
    if options.rows:
        X = np.load(options.rows)[: options.size].astype(np.float32, copy=False)
    else:
        X = np.empty((options.size, 384), np.float32)
        with ThreadPoolExecutor() as pool:
            for seed, part in enumerate(np.array_split(X, 16)):
                pool.submit(np.random.default_rng(seed).standard_normal, None, np.float32, part)
    rng = np.random.default_rng(0)
    noise = X[:1000].std() / 2 * rng.standard_normal((options.batch, X.shape[1]), np.float32)
    return X, X[rng.integers(len(X), size=options.batch)] + noise


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=Path)
    parser.add_argument("--size", type=int, default=2**20, help="rows")
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--processes", type=int, default=8, help="of HTTP, before the cluster")
    parser.add_argument("--connections", type=int, default=256)
    parser.add_argument("--batch", type=int, default=10_240, help="queries in one Arrow stream")
    parser.add_argument("--seconds", type=float, default=2, help="for each figure")
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    began, device = time.monotonic(), ("--device", options.device)
    with ExitStack() as stack:
        enter = stack.enter_context
        here, there = (Path(enter(tempfile.TemporaryDirectory()), "data") for _ in range(2))
        pool = enter(ProcessPoolExecutor(max(GENERATORS, options.processes), context))
        threads, manager = enter(ThreadPoolExecutor(16)), enter(context.Manager())
        X, Q = rows_and_queries(options)
        parts = pool.map(columns, (range(len(X))[n : n + 2**16] for n in range(0, len(X), 2**16)))
        client = enter(mgknn.local_cluster(1, options.device))
        table, record = pa.concat_tables(parts), catalog.Record("R", uuid.uuid4().hex, "")
        index = mgknn.Index.build(
            X, "cosine", ids=table["id"], attributes=table.drop("id"), device=options.device
        )
        # Written directly, since a million upserts would take longer than all the rest.
        catalog.change(Folder(str(here)), lambda known: known.add(record))
        compiling = threads.submit(index.search, Q)
        index.save(here / record.place)
        compiling.result()
        shutil.copytree(here, there, copy_function=os.link)
        on_cluster = *device, "--scheduler", client.scheduler.address
        servers = [server(here, *device)] + [
            server(there, *on_cluster) for _ in range(options.processes)
        ]
        alone, *several = threads.map(lambda ready: ready(Q), [*map(enter, servers)])
        print(f"{len(X):,} x {X.shape[1]}, ready in {time.monotonic() - began:.0f} s", flush=True)
        report("In process", [alone], index, Q, pool, manager, options)
        attached = mgknn.attach(published_name(record, Folder(str(there))), client=client)
        report(f"Cluster, {len(several)} servers", several, attached, Q, pool, manager, options)
    print(f"{time.monotonic() - began:.0f} s in all")


if __name__ == "__main__":
    main()
