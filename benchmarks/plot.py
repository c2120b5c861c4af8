"""Draw the time and recall in docs/performance.md as docs/performance.svg. It needs no GPU.

python benchmarks/plot.py
"""

from matplotlib import rc_context
from matplotlib.figure import Figure
from recorded import DOCS, number, table

COLOURS = {"mgknn": "#1f6fb2", "CAGRA": "#c2571a", "IVF-Flat": "#7a7e82"}


def main():
    rows = table("performance.md", "Beside approximate search")
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, colour in COLOURS.items():
        cells = [dict(row) for index, row in rows.items() if index.startswith(name)]
        if not cells:
            continue
        recalls, times = ([number(cell[column]) for cell in cells] for column in ("Recall", "ms"))
        axes.plot(recalls, times, "o-", color=colour, label=name)
        if name == "mgknn":
            axes.axhline(times[0], color=colour, linestyle=":", linewidth=1)
    axes.set(xlabel="Recall", ylabel="ms for 10,240 queries, k = 10", yscale="log")
    axes.set_title("A million text embeddings on one H100", loc="left")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    # The same table then gives the same file.
    with rc_context({"svg.hashsalt": "mgknn", "svg.fonttype": "none"}):
        figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
