"""Time search on the CPU beside faiss and scikit-learn, with the same threads.

    python benchmarks/cpu.py [--filters | --bits]

Each contender has its own process, because importing faiss can leave scikit-learn one thread. They
take turns, so that the machine's pace drifts alike for all.
"""

import functools
import importlib.util
import itertools
import math
import multiprocessing
import sys
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import numpy as np

QUERIES, K, RUNS, TURNS = 2000, 10, 9, 5
SHAPES = [(200_000, 128), (50_000, 768), (1_000_000, 3)]


def ours(X, Q):
    import mgknn

    return functools.partial(mgknn.Index.build(X, device="cpu").search, Q, K)


def scikit_learn(X, Q):
    from sklearn.neighbors import NearestNeighbors

    return functools.partial(NearestNeighbors(n_neighbors=K).fit(X).kneighbors, Q)


def faiss(X, Q):
    from faiss import IndexFlatL2

    index = IndexFlatL2(X.shape[1])
    index.add(X)
    return functools.partial(index.search, Q, K)


def product(X, Q):
    """The arithmetic that no exhaustive float32 search can go below."""
    out = np.empty((len(Q), 1000), np.float32)
    return lambda: [np.matmul(Q, rows.T, out=out) for rows in np.split(X, len(X) // 1000)]


CONTENDERS = {"mgknn": ours, "scikit-learn": scikit_learn, "the product alone": product}
if importlib.util.find_spec("faiss"):
    CONTENDERS["faiss-cpu"] = faiss


@functools.lru_cache(1)
def prepared(name, n_rows, width):
    rng = np.random.default_rng(0)
    X, Q = (rng.standard_normal((n, width), np.float32) for n in (n_rows, QUERIES))
    return CONTENDERS[name](X, Q)


def seconds(*case):
    search = prepared(*case)
    time.sleep(0.2)  # The last contender's threads spin for a while.
    return timeit.timeit(search, number=1)


def filtered(name, turn, share, n_queries):
    """On the first shape, with a scattered filter that is new each turn, and ready as a bitmap."""
    search, passing = (
        prepared(name, *SHAPES[0]),
        np.random.default_rng([turn, n_queries]).random(SHAPES[0][0]) < share,
    )
    options = {"where": passing}
    if name != "mgknn":
        from faiss import IDSelectorBitmap, SearchParameters

        bits = np.packbits(passing, bitorder="little")
        options = {"params": SearchParameters(sel=(chosen := IDSelectorBitmap(bits)))}
        assert chosen.is_member(int(passing.argmax()))
    once = functools.partial(search.func, search.args[0][:n_queries], K, **options)
    return best_time(once, n_queries)


def of_bits(name, turn, width, n_queries):
    """100,000 rows, with three bits in ten set."""
    rng = np.random.default_rng(turn)
    X, Q = (rng.random((n, width), np.float32) < 0.3 for n in (100_000, n_queries))
    if name == "mgknn":
        import mgknn

        index = mgknn.Index.build(X, "hamming", device="cpu")
    else:
        from faiss import IndexBinaryFlat

        index, Q = IndexBinaryFlat(width), np.packbits(Q, axis=1)
        index.add(np.packbits(X, axis=1))
    return best_time(functools.partial(index.search, Q, K), n_queries)


def best_time(search, n_queries):
    time.sleep(0.2)
    return min(timeit.repeat(search, number=1, repeat=30 if n_queries == 1 else 3))


def beside_faiss(timing, heading, cases):
    print(f"| {heading} | Queries | mgknn, ms | faiss-cpu, ms |\n|--:|--:|--:|--:|")
    with ExitStack() as stack:
        processes = {name: stack.enter_context(_fresh()) for name in ("mgknn", "faiss-cpu")}
        for case in itertools.product(cases, [1, 256]):
            turns = [
                [
                    pool.submit(timing, name, turn, *case).result()
                    for name, pool in processes.items()
                ]
                for turn in range(TURNS)
            ]
            times = np.min(turns, axis=0)
            print("| {} | {} |".format(*case), *(f"{t * 1e3:.1f} |" for t in times), flush=True)


def _fresh():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def main():
    print(f"| Rows x width | Contender | ms, best of {RUNS} | mgknn's time over it |")
    print("|---|---|--:|--:|")
    with ExitStack() as stack:
        processes = {name: stack.enter_context(_fresh()) for name in CONTENDERS}
        for n_rows, width in SHAPES:
            best = dict.fromkeys(CONTENDERS, math.inf)
            for name in [*CONTENDERS] * RUNS:
                taken = processes[name].submit(seconds, name, n_rows, width).result()
                best[name] = min(best[name], taken)
            for name, taken in best.items():
                cells = f"{taken * 1e3:.0f} | {best['mgknn'] / taken:.2f}"
                print(f"| {n_rows:,} x {width} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    if "--filters" in sys.argv:
        beside_faiss(filtered, "Share that passes", [0.9, 0.5, 0.1, 0.01])
    elif "--bits" in sys.argv:
        beside_faiss(of_bits, "Bits", [64, 256, 1024, 2048])
    else:
        main()
