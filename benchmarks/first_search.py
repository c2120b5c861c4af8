"""A new process's first fit and search of case R: ``python benchmarks/first_search.py``.

The first process has empty caches of compiled kernels, ours and CuPy's, and the second has the
first's. The clock starts once the rows are on the GPU.
"""

import os
import subprocess
import sys
import tempfile
import time


def once():
    import cupy as cp
    from embeddings import load

    import mgknn

    X, Q = map(cp.asarray, load("R"))
    build, began = mgknn.Index.build, time.perf_counter()
    build(X, "cosine").search(Q, 10)[1].get()
    print(f"{(time.perf_counter() - began) * 1e3:.0f} ms")


def main():
    with tempfile.TemporaryDirectory() as folder:
        caches = dict.fromkeys(["XDG_CACHE_HOME", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"], folder)
        for name in "No cached kernels", "With them":
            print(name, end=": ", flush=True)
            subprocess.run([sys.executable, __file__, "once"], env=os.environ | caches, check=True)


if __name__ == "__main__":
    (once if sys.argv[1:] else main)()
