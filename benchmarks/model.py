"""Model long searches of case D on many GPUs from the recorded costs. It needs no GPU.

python benchmarks/model.py
"""

from recorded import number, table

#: That the scheduler takes from the workers each second, at most.
MOST_REPORTS = 500
COSTS = [number(cell) for ((_, cell),) in table("scaling.md", "Costs").values()]
CALLER, BLOCK_MS, QUERY_BYTES, GPU, CALL_MS = COSTS


def from_numpy(gbit):
    return lambda gpus: {"the link": gbit * 1e9 / 8 / QUERY_BYTES, "the caller": CALLER}


def from_dask(block):
    def limits(gpus):
        free = 1 - min(2 * gpus, MOST_REPORTS) * CALL_MS / 1e3
        return {"the scheduler": free * block / (BLOCK_MS / 1e3)}

    return limits


SOURCES = {
    "NumPy, over 10 Gbit/s": from_numpy(10),
    "NumPy, over 100 Gbit/s": from_numpy(100),
    "Dask, blocks of 12,800": from_dask(12_800),
    "Dask, blocks of 2,000,000": from_dask(2_000_000),
}


def main():
    print("| Queries from | 64 GPUs | 1,024 GPUs |\n|---|--:|--:|")
    for source, limits_of in SOURCES.items():
        cells = []
        for gpus in 64, 1024:
            limits = {"the GPUs": gpus * GPU, **limits_of(gpus)}
            first = min(limits, key=limits.get)
            cells.append(f"{limits[first] / 1e6:.1f} million, {first}")
        print(f"| {source} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
