"""Draw the first table of docs/performance.md as docs/performance.svg. It needs no GPU.

python benchmarks/plot.py
"""

from matplotlib import rc_context
from matplotlib.figure import Figure
from recorded import DOCS, number, table

OURS, OTHERS = "#1f6fb2", "#a0a4a8"


def contenders(row):
    """Each one's name, milliseconds and the cell after that: its share of the ceiling, if it is
    mgknn, or else of exact answers."""
    return [
        (heading.removesuffix(", ms"), number(cell), row[column + 1][1])
        for column, (heading, cell) in enumerate(row)
        if heading.endswith(", ms")
    ]


def main():
    cases = table("performance.md", "Beside other libraries")
    figure = Figure(figsize=(8, 5), layout="constrained")
    for axes, (case, row) in zip(figure.subplots(len(cases)), cases.items(), strict=True):
        names, times, shares = zip(*contenders(row), strict=True)
        notes = [f"{shares[0]} of the fp16 ceiling", *(f"{share} exact" for share in shares[1:])]
        bars = axes.barh(names, times, color=[OURS] + [OTHERS] * (len(names) - 1))
        labels = [f"{time:,g} ms, {note}" for time, note in zip(times, notes, strict=True)]
        axes.bar_label(bars, labels, padding=4)
        shape, k = row[0][1].split(", ")
        axes.set_title(f"{case}: {shape}, k = {k}", loc="left", fontsize="medium")
        axes.set(xlim=(0, 1.35 * max(times)), xticks=[], frame_on=False)
        axes.tick_params(length=0)
        axes.invert_yaxis()
    # The same table then gives the same file.
    with rc_context({"svg.hashsalt": "mgknn", "svg.fonttype": "none"}):
        figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
