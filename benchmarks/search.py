"""Time exact search on one GPU beside the fp16 ceiling and the peers that are installed.

    python benchmarks/search.py [CASE ...]

Rows and queries are float32, already on the GPU. Those of R and S are embeddings, under the cosine
metric; they have unit length, so the peers' Euclidean distance ranks them alike. The others are
Gaussian and Euclidean. Each contender is checked on a sample of the queries against float64 direct
differences.
"""

import argparse
from functools import partial

from embeddings import MODELS
from measuring import CASES, QUERIES, ceiling, exact_share, gaussian, real, timed, truth
from peers import PEERS

import mgknn


def mgknn_search(metric, X, k):
    index = mgknn.Index.build(X, metric, device="gpu")
    return lambda Q: index.search(Q, k)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help="of R, S, A, B, C, D; by default all"
    )
    cases = parser.parse_args().cases or list(CASES)
    if unknown := set(cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    top = ceiling()
    print("| Case | Contender | ms | Of the ceiling | Times mgknn's | Exact queries |")
    print("|---|---|--:|--:|--:|--:|")
    absent = set()
    for case in cases:
        n_rows, width, k = CASES[case]
        X, Q = real(case) if case in MODELS else gaussian(n_rows, width)
        metric = "cosine" if case in MODELS else "euclidean"
        expected, ours = truth(X, Q, k, metric), None
        for name, prepare in {"mgknn": partial(mgknn_search, metric), **PEERS}.items():
            try:
                search = prepare(X, k)
            except ImportError:
                absent.add(name)
                continue
            seconds, found = timed(partial(search, Q), 3 if ours else 9)
            ours = ours or seconds
            exact = exact_share(found, expected)
            share = 2 * n_rows * QUERIES * width / seconds / top
            cells = f"{seconds * 1e3:.1f} | {share:.0%} | {seconds / ours:.1f} | {exact:.1%}"
            print(f"| {case} | {name} | {cells} |", flush=True)
            if name == "mgknn" and exact < 1:
                raise SystemExit("mgknn's answer is not exact")
            del search, found
    if absent:
        print(f"\nNot installed: {', '.join(sorted(absent))}")


if __name__ == "__main__":
    main()
