"""How a search shows that it is getting on, and how it is stopped."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

NO_SPAN = nullcontext()


class Monitor:
    """Work is cut into steps of a fraction of a second, and reports each one here."""

    #: The share of their usual length that steps should have, if someone may want to cut in.
    step_share = 1.0

    def step(self) -> None:
        """Called between steps. An exception raised here stops the work."""

    def progress(self, done: int, total: int) -> None:
        """How far the present part of the work has come. It may be called from any thread."""

    def span(self, name: str, *, gpu: bool = False) -> AbstractContextManager[None]:
        """Surrounds what a timeline shows as one span. `gpu` work is queued, not waited for."""
        return NO_SPAN

    @contextmanager
    def slow_step(self) -> Iterator[None]:
        """Surrounds a step that cannot be cut and may take seconds, such as a compilation."""
        yield
