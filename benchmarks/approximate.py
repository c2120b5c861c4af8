"""Case R beside FlashLib's approximate indexes: ``python benchmarks/approximate.py``.

Recall is the share of the ten true neighbours that are found, over all the queries.
"""

import time
from functools import partial

import cupy as cp
import torch
from flashlib import CAGRA, IVFFlat
from measuring import ceiling, exact_share, real, timed, truth

import mgknn

K = 10
#: Each index, its setting that trades time for recall, and the values to try.
INDEXES = {
    "CAGRA": (partial(CAGRA, graph_degree=32), "itopk_size", (32, 64, 128, 256, 512)),
    "IVF-Flat": (partial(IVFFlat, nlist=1024), "nprobe", (4, 8, 32, 128)),
}


def main():
    ceiling()
    X, Q = real("R")
    print("| Index | Build, s | ms | Recall |\n|---|--:|--:|--:|")
    build, index = timed(partial(mgknn.Index.build, X, "cosine"), 1)
    seconds, (_, exact) = timed(partial(index.search, Q, K), 9)
    assert exact_share(exact, truth(X, Q, K, "cosine")) == 1
    print(f"| mgknn | {build:.2f} | {seconds * 1e3:.1f} | 1 |", flush=True)
    # The vectors have unit length, so their Euclidean distance ranks them as cosine does.
    rows, queries = (torch.as_tensor(array, device="cuda") for array in (X, Q))
    for name, (make, setting, values) in INDEXES.items():
        began = time.perf_counter()
        index = make().fit(rows)
        torch.cuda.synchronize()
        build = time.perf_counter() - began
        for value in values:
            seconds, (_, found) = timed(
                partial(index.kneighbors, queries, K, **{setting: value}), 5
            )
            recall = float((cp.asarray(found)[:, None] == exact[..., None]).any(axis=2).mean())
            print(
                f"| {name}, {setting} {value} | {build:.1f} | {seconds * 1e3:.1f} | {recall:.3f} |"
            )


if __name__ == "__main__":
    main()
