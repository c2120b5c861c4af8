"""Who still needs each index, and so when it goes. No clock, no I/O."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

#: The owner of what the scheduler holds for itself.
SCHEDULER = ""
#: Seconds after its last search for which an index that had a name is kept. A short call by name
#: takes no hold, so this is what lets it finish.
_LINGER = 2.0


@dataclass
class Lifetime:
    """Owns the record of who refers to one index."""

    owner: str
    #: When it may go; None until the owner has let go.
    expires: float | None = None
    #: Whether it has ever been published, so that others may be using it.
    shared: bool = False
    #: Its names, and attached handles' calls and lazy results, each with its client.
    holds: dict[str, str] = field(default_factory=dict)


class Lifetimes:
    """Owns the `Lifetime` of every index."""

    def __init__(self) -> None:
        self.of: dict[str, Lifetime] = {}
        self._held: dict[str, str] = {}
        #: A release travels apart from its hold, and can overtake it.
        self._released_early: deque[str] = deque(maxlen=4096)
        #: The indexes with no owner and no hold.
        self._unwanted: set[str] = set()

    def begin(self, index: str, owner: str) -> None:
        self.of[index] = Lifetime(owner)

    def inherit(self, index: str, fitted: str) -> None:
        """For the index that a fitted one has become."""
        life = self.of[fitted]
        self.of[index] = Lifetime(life.owner, shared=life.shared)
        if life.expires is not None:
            self.disown(index, life.expires)

    def end(self, index: str) -> None:
        del self.of[index]
        self._unwanted.discard(index)

    def hold(self, index: str, hold: str, client: str) -> None:
        if hold not in self._released_early:
            self.of[index].shared, self.of[index].holds[hold] = True, client
            self._held[hold] = index
            self._unwanted.discard(index)

    def release(self, hold: str, until: float) -> None:
        if (index := self._held.pop(hold, None)) is None:
            self._released_early.append(hold)
            return
        del self.of[index].holds[hold]
        if self.of[index].expires is not None:
            self.disown(index, until)

    def disown(self, index: str, until: float) -> None:
        """The owner lets go. The index is kept `until` then at least."""
        if life := self.of.get(index):
            life.expires = max(life.expires or until, until)
            if not life.holds:
                self._unwanted.add(index)

    def client_left(self, client: str, now: float) -> list[str]:
        """Releases its holds, and returns the indexes that it owns."""
        for hold, index in list(self._held.items()):
            if self.of[index].holds[hold] == client:
                self.release(hold, now)
        return [index for index, life in self.of.items() if life.owner == client]

    def expired(self, now: float, searched: Callable[[str], float]) -> list[str]:
        """`searched` says when an index was last searched."""
        return [
            index
            for index in self._unwanted
            if (self.of[index].expires or 0) < now
            and not (self.of[index].shared and now < searched(index) + _LINGER)
        ]
