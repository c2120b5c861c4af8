"""The names by which callers and the catalog refer to things."""

from __future__ import annotations

#: The stream message by which a client lets go of an index.
RELEASE = "mgknn-release"


def lease_key(index: str) -> str:
    """The key of a task that every lazy result of the index depends on."""
    return f"mgknn-lease-{index}"


def check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"An index's name must be a string, not a {type(name).__name__}.")
    if not name.strip() or not name.isprintable():
        raise ValueError(f"An index's name must be printable and not blank, unlike {name!r}.")
