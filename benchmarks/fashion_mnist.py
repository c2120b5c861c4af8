"""Classify Fashion-MNIST from a Dask array on four workers, and compare with scikit-learn.

    python benchmarks/fashion_mnist.py [--device cpu] [FOLDER]

The data is Zalando Research's; Debian packages it as dataset-fashion-mnist.
"""

import argparse
import gzip
import time
from collections import Counter
from pathlib import Path

import dask.array as da
import numpy as np
from sklearn.neighbors import KNeighborsClassifier

import mgknn


def load(folder, part):
    def read(name, header):
        content = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 784), read("labels-idx1", 8)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    (X, y), (Q, truth) = load(options.folder, "train"), load(options.folder, "t10k")
    expected = KNeighborsClassifier(5).fit(X.astype(float), y).predict(Q.astype(float))
    with mgknn.local_cluster(4, options.device):
        knn = mgknn.KNeighborsClassifier(5, device=options.device)
        knn.fit(da.from_array(X, chunks=(7000, -1)), da.from_array(y, chunks=7000))
        predicted = knn.predict(da.from_array(Q, chunks=(2500, -1))).compute()
        began = time.perf_counter()
        again = knn.predict(Q)
        seconds = time.perf_counter() - began
        workers = knn.index_.status()["workers"].values()
    paths = sum((Counter(worker["answered"]) for worker in workers), Counter())
    print(f"{len(workers)} workers on {', '.join({worker['device'] for worker in workers})}")
    print(f"shard searches by path: {dict(paths)}")
    print(
        f"mgknn: {(predicted == truth).sum():,} of {len(Q):,} right; predict took {seconds:.3f} s"
    )
    print(f"scikit-learn, float64: {(expected == truth).sum():,} right")
    if (predicted != expected).any() or (again != expected).any():
        raise SystemExit("The predictions differ from scikit-learn's.")


if __name__ == "__main__":
    main()
