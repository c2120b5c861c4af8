"""How a search shows that it is getting on, and how it is stopped."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class Pace:
    """Work is cut into steps of a fraction of a second, and reports each one here."""

    def step(self) -> None:
        """Called between steps. An exception raised here stops the work."""

    @contextmanager
    def slow_step(self) -> Iterator[None]:
        """Surrounds a step that cannot be cut and may take seconds, such as a compilation."""
        yield
