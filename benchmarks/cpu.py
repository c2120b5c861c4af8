"""Time search on the CPU beside faiss and scikit-learn, with the same threads.

python benchmarks/cpu.py
"""

import time
from contextlib import suppress
from functools import partial

import numpy as np
from sklearn.neighbors import NearestNeighbors

import mgknn

QUERIES, K, RUNS = 2000, 10, 5
SHAPES = [(200_000, 128), (50_000, 768), (1_000_000, 3)]


def contenders(X):
    yield "mgknn", partial(mgknn.Index.build(X, device="cpu").search, k=K)
    yield "scikit-learn", NearestNeighbors(n_neighbors=K).fit(X).kneighbors
    with suppress(ImportError):
        import faiss

        index = faiss.IndexFlatL2(X.shape[1])
        index.add(X)
        yield "faiss-cpu", partial(index.search, k=K)


def main():
    print("| Rows x width | Contender | ms, best of 5 | Times mgknn's |\n|---|---|--:|--:|")
    for n_rows, width in SHAPES:
        rng, ours = np.random.default_rng(0), None
        X, Q = (rng.standard_normal((n, width), np.float32) for n in (n_rows, QUERIES))
        for name, search in contenders(X):
            seconds = []
            for _ in range(RUNS):
                began = time.perf_counter()
                search(Q)
                seconds.append(time.perf_counter() - began)
            ours = ours or min(seconds)
            cells = f"{min(seconds) * 1e3:.0f} | {min(seconds) / ours:.2f}"
            print(f"| {n_rows:,} x {width} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
