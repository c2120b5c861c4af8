"""Time the search of sparse rows beside scikit-learn, and on a GPU also beside cuSPARSE.

    python benchmarks/sparse_rows.py [--quick] [--lines 12]

The rows are the TF-IDF of passages of the installed Python sources, and the queries are other
passages. Fits are not timed. The others answer a sample of the queries, and all times are scaled
to 1,000. mgknn starts from SciPy's queries and ends with NumPy's results.
"""

import argparse
import importlib
import itertools
import os
import sysconfig
import time
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.neighbors import NearestNeighbors

import mgknn
from mgknn.search import driver

K = 10


def passages(lines):
    for root in dict.fromkeys(sysconfig.get_path(name) for name in ("stdlib", "purelib")):
        for folder, inner, names in os.walk(root):
            inner[:] = sorted(name for name in inner if not name.endswith("-packages"))
            for name in sorted(name for name in names if name.endswith(".py")):
                text = Path(folder, name).read_text("utf-8", "replace").splitlines()
                text = [line for line in text if line.strip()]
                yield from (" ".join(text[at : at + lines]) for at in range(0, len(text), lines))


def corpus(n_rows, n_queries, lines):
    texts = itertools.islice(passages(lines), n_rows + n_queries)
    every = TfidfVectorizer(dtype=np.float32).fit_transform(texts)
    every.sort_indices()
    order = np.random.default_rng(0).permutation(every.shape[0])
    return every[np.sort(order[n_queries:])], every[order[:n_queries]]


def timed(search, Q, runs):
    """The best milliseconds for 1,000 queries, after a short warm-up; and the result."""
    search(Q[:32])
    seconds = []
    for _ in range(runs):
        began = time.perf_counter()
        found = search(Q)
        seconds.append(time.perf_counter() - began)
    return 1e6 * min(seconds) / Q.shape[0], found


def scikit_learn(X, Q, metric, runs):
    """The better of one thread and all."""
    models = (NearestNeighbors(n_neighbors=K, metric=metric, n_jobs=n) for n in (None, -1))
    return min((timed(m.fit(X).kneighbors, Q, runs) for m in models), key=lambda each: each[0])


def cusparse(X, Q, runs):
    """Cosine in float32, by either of its products; and the product with no top-k at all."""
    cp, sparse = map(importlib.import_module, ("cupy", "cupyx.scipy.sparse"))
    rows, columns = sparse.csr_matrix(X), sparse.csr_matrix(X.T.tocsr())

    def top(scores):
        # CuPy's argpartition sorts whole rows, which takes longer than K passes.
        scores, best = cp.ascontiguousarray(scores), []
        for _ in range(K):
            best.append(scores.argmax(axis=1))
            scores[cp.arange(len(scores)), best[-1]] = -np.inf
        return cp.stack(best, axis=1)

    def search(product, finish, Q):
        batches = (sparse.csr_matrix(Q[at : at + 512]) for at in range(0, Q.shape[0], 512))
        found = [finish(product(batch)) for batch in batches]
        cp.cuda.Device().synchronize()
        return found

    products = {
        "SpMM": lambda q: (rows @ q.toarray().T).T,
        "SpGEMM": lambda q: (q @ columns).toarray(),
    }
    for name, product in products.items():
        for what, finish in ("alone", len), ("with top-k", top):
            try:
                ms = timed(partial(search, product, finish), Q, runs)[0]
            except (RuntimeError, MemoryError) as error:  # SpGEMM gives up on large products.
                print(f"cuSPARSE {name} {what} failed: {error}")
            else:
                print(f"cuSPARSE {name} {what}, cosine: {ms:.2f} ms", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer rows, queries and runs")
    parser.add_argument("--lines", type=int, default=12, help="lines in a passage")
    given = parser.parse_args()
    n_rows, n_queries, sample, runs = (
        (2**16, 8192, 512, 1) if given.quick else (2**18, 10_240, 1024, 3)
    )
    X, Q = corpus(n_rows, n_queries, given.lines)
    print(f"{X.shape[0]:,} x {X.shape[1]:,}, {X.nnz / X.shape[0]:.0f} values a row, k = {K}")
    print(f"{len(os.sched_getaffinity(0))} cores; ms for 1,000 queries", flush=True)
    devices = {"cpu": (Q[:sample], runs)} | ({"gpu": (Q, 3)} if driver.gpu_count() else {})
    for metric in "cosine", "manhattan", *["euclidean"] * (not given.quick):
        some = Q[: sample // 8 if metric == "manhattan" else sample]
        theirs, (expected, _) = scikit_learn(X, some, metric, runs)
        line = f"{metric:10} scikit-learn {theirs:9.1f}"
        for device, (queries, repeats) in devices.items():
            with mgknn.Index.build(X, metric, device=device) as index:
                ms, (found, _) = timed(partial(index.search, k=K), queries, repeats)
            # scikit-learn works in float32 here.
            np.testing.assert_allclose(found[: len(expected)], expected, atol=2e-3)
            line += f"   {device} {ms:8.2f} ({theirs / ms:.1f}x)"
        print(line, flush=True)
    if "gpu" in devices:
        cusparse(X, Q[: 4 * sample], 2)


if __name__ == "__main__":
    main()
