"""What searching an index in pieces costs, and what making whole copies of it costs. Pure.

The figures are round ones, from the benchmarks. They decide only when a
copy is made and which group is asked, never an answer.
"""

from __future__ import annotations

from mgknn.cluster.protocol.spec import Spec
from mgknn.search.devices import Device

#: Seconds for one more call between workers, and bytes a second that travel.
_CALL, _WIRE = 0.001, 1e9
#: Bytes a second that are loaded. On the CPU, that takes cores from the searches.
_LOADING_ON_CPU, _LOADING_ON_GPU = 1e8, 3e9
#: Seconds that making any copy takes, so that a few searches of a small index make none.
LEAST_COPYING = 0.25
#: Seconds that one more block of rows adds to a search: for the batch, and for each query.
_BLOCK_ON_CPU, _BLOCK_ON_GPU = (3e-4, 1e-5), (2e-4, 5e-8)
#: Bytes a second at which loaded shards are combined into one block.
_COMBINING_ON_CPU, _COMBINING_ON_GPU = 3e8, 1e11
#: A CPU core's rates and a GPU's: bytes of rows that it reads, and products that it sums, a second.
_RATES_ON_CPU, _RATES_ON_GPU = (5e9, 2.5e10), (6e12, 3.5e14)
#: How many times longer a metric takes that is no matrix product.
_NO_PRODUCT = 30
#: How many products take as long as a sparse row does.
_SPARSE_PAIR = 512
#: Seconds of searching that repay a batch's journey.
_WORTH_A_BATCH = 0.004


def fan_out(n_workers: int, nbytes: int) -> float:
    """Seconds to send a batch to the rest of a group, and to merge their results."""
    return (n_workers - 1) * (_CALL + nbytes / _WIRE)


def blocks(on_cpu: bool, n_blocks: int, n_queries: int) -> float:
    """Seconds that a device loses by having its rows in `n_blocks` blocks rather than one."""
    batch, query = _BLOCK_ON_CPU if on_cpu else _BLOCK_ON_GPU
    return (n_blocks - 1) * (batch + query * n_queries)


def copying(spec: Spec, on_cpu: bool, fetched: int, loaded: int) -> float:
    """Seconds for one worker to fetch so many shards, and to load so many."""
    loading = _LOADING_ON_CPU if on_cpu else _LOADING_ON_GPU
    return LEAST_COPYING + spec.shard_rows * spec.row_bytes * (fetched / _WIRE + loaded / loading)


def combining(spec: Spec, on_cpu: bool) -> float:
    """Seconds for a worker that has loaded every shard to make one block of them."""
    rate = _COMBINING_ON_CPU if on_cpu else _COMBINING_ON_GPU
    return LEAST_COPYING / 10 + spec.n_rows * spec.row_bytes / rate


def _searching(spec: Spec, device: Device) -> tuple[float, float]:
    """Seconds for one device to search the whole index: for a batch, and for each query."""
    rates = _RATES_ON_CPU if device.kind == "cpu" else _RATES_ON_GPU
    reading, multiplying = (rate * device.speed for rate in rates)
    quick = spec.metric.is_screened_by_product or spec.metric.packed
    products = spec.rows.shape[0] * (1 if quick else _NO_PRODUCT)
    products, n_rows = _SPARSE_PAIR if spec.rows.sparse else products, max(1, spec.n_rows)
    return n_rows * spec.rows.nbytes / reading, n_rows * products / multiplying


def least_batch(spec: Spec, device: Device, n_workers: int) -> int:
    """The fewest queries that are worth sending to a group of so many workers."""
    batch, query = _searching(spec, device)
    worth = max(_WORTH_A_BATCH * n_workers, 2 * batch) / query
    return int(min(max(worth, 128 if device.kind == "cpu" else 256), 4096)) // 128 * 128


def worth_spreading(spec: Spec, device: Device, n_queries: int, n_workers: int) -> bool:
    """Whether so few queries are answered sooner by splitting the rows than by splitting them."""
    batch, query = _searching(spec, device)
    used = -(-n_queries // least_batch(spec, device, 1))
    gain = (batch + query * n_queries) * (1 / used - 1 / n_workers)
    return used < n_workers and gain > 3 * fan_out(n_workers, 0)
