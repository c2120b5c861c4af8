"""An index that changes, as the catalog knows it; and who should write it. No clock, no I/O."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from mgknn.cluster.protocol.logs import Head
from mgknn.cluster.protocol.spec import Spec
from mgknn.cluster.scheduler.membership import Member, Members
from mgknn.storage.contents import Header
from mgknn.storage.versions import Version


@dataclass
class Pin:
    """A caller's claim on one version."""

    serial: int
    client: str
    #: When it may go; None until the caller has let go.
    expires: float | None = None


@dataclass(eq=False)
class Log:
    """Owns the record of its writer, its mirrors, its large segments and its pinned versions."""

    spec: Spec
    header: Header
    #: What its first writer starts from, if it has no folder.
    first: Version | None
    #: The ids of its large segments, by name.
    segments: dict[str, str] = field(default_factory=dict)
    #: The index that it began as, if it was fitted.
    fitted: str = ""
    pins: dict[str, Pin] = field(default_factory=dict)
    #: Whether the handle that fitted it knows that it changes, and so will release it as such.
    claimed: bool = False

    #: Its latest writer's epoch and member; and once that is ready, the member and its worker.
    epoch: int = 0
    appointed: str = ""
    writer: tuple[str, str] | None = None
    #: As the writer last told it. None until one has opened it.
    head: Head | None = None
    #: Why the last worker could not be its writer, and whether no other could either.
    error: Exception | None = None
    hopeless: bool = False
    #: Whether someone else has taken its folder. Its writer still answers for the last version.
    ousted: bool = False
    #: With no folder, the members that each have every write that has returned.
    mirrors: tuple[str, ...] = ()
    mend_at: float = 0.0

    def has_writer(self, members: Members) -> bool:
        member = members.get(self.writer[0]) if self.writer else None
        return bool(member and member.up and self.writer == (member.key, member.address))

    def candidates(self, members: Members, load: Counter[str]) -> list[Member]:
        """For its writer, best first. `load` counts the indexes that each member writes."""
        able = [m for m in members.values() if m.up and (m.key in self.mirrors or not self.mirrors)]
        return sorted(able, key=lambda m: (m.leaving, m.suspect, load[m.key], self._order(m)))

    def _order(self, member: Member) -> int:
        return zlib.crc32(f"{self.spec.id}{member.key}".encode())

    def wanted_mirrors(
        self, writer: str, members: Members, failed: Collection[str] = ()
    ) -> list[Member]:
        """The writer's own member, and others: on other hosts if there are any, and as they are."""
        chosen = [members[writer]]
        others = [
            member
            for member in members.values()
            if member.up
            and not member.leaving
            and member.key != writer
            and member.address not in failed
        ]
        while others and sum(not member.leaving for member in chosen) < self.spec.replicas:
            hosts = {member.host for member in chosen if not member.leaving}
            best = min(
                others, key=lambda m: (m.host in hosts, m.key not in self.mirrors, self._order(m))
            )
            chosen.append(best)
            others.remove(best)
        return chosen

    def copies(self, members: Members) -> list[Member]:
        return [members[key] for key in self.mirrors if key in members and members[key].up]
