"""The measurements in the manual's tables, which is the one place where they are kept."""

from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def table(page, section):
    """A section's first table: for each row's first cell, its (heading, cell) pairs."""
    text = (DOCS / page).read_text(encoding="utf-8").split(f"## {section}\n")[1]
    lines = next(part for part in text.split("\n\n") if part.startswith("|")).splitlines()
    (_, *headings), _, *rows = ([cell.strip() for cell in it.split("|")[1:-1]] for it in lines)
    return {name: list(zip(headings, cells, strict=True)) for name, *cells in rows}


def number(cell):
    return float(cell.replace(",", ""))
