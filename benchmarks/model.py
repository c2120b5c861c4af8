"""Model a batch of queries on 8 and 64 GPUs from the recorded costs. It needs no GPU.

python benchmarks/model.py

docs/performance.md states the assumptions.
"""

from recorded import number, table

#: Of the recorded searches and exchange: queries, and rows in units of 2²⁰.
SEARCHED, ROWS_A, ROWS_D = 10_240, 1, 10
BATCH, PEERS = 16_384, 3
#: GPUs, and rows in units of 2²⁰.
CLUSTERS = [(8, 10), (8, 400), (64, 400), (64, 3200)]


def search_ms(rows):
    """On one worker: the line through cases A and D, slowed as D is through Dask."""
    cases = table("performance.md", "Beside other libraries")
    a, d = (number(dict(cases[case])["mgknn, ms"]) for case in "AD")
    through = dict(table("performance.md", "Through Dask")["102,400 queries, ms"])
    slowing = number(through["1 worker"]) / number(through["In process"])
    return (a + (d - a) * (rows - ROWS_A) / (ROWS_D - ROWS_A)) * BATCH / SEARCHED * slowing


def overheads_ms(transport):
    """For k = 10: the broadcast with the exchange, and what the search leaves of the rest."""
    whole, *moving = (number(c) for _, c in table("transports.md", "Measured")[transport][:3])
    return sum(moving), whole - sum(moving) - search_ms(ROWS_A)


def main():
    print("| GPUs | Rows | Search, ms | With TCP, ms | Queries a second ", end="")
    print("| With NCCL, ms | Queries a second |\n|--:|--:|--:|--:|--:|--:|--:|")
    for gpus, rows in CLUSTERS:
        search = search_ms(rows / gpus)
        cells = [gpus, f"{rows:,} · 2²⁰", f"{search:.0f}"]
        for transport, growth in ("TCP", (gpus - 1) / PEERS), ("NCCL", 1):
            moving, rest = overheads_ms(transport)
            whole = search + moving * growth + rest
            cells += f"{whole:,.0f}", f"{round(BATCH / whole) * 1000:,}"
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
