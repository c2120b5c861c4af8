"""Whether to kill a worker that is in trouble. Pure: no clock, no I/O."""

from __future__ import annotations

from mgknn.cluster.protocol.messages import Look
from mgknn.settings import Limits


def reason_to_kill(
    look: Look, poisoned: bool, silent_for: float, recent_kills: int, limits: Limits
) -> str | None:
    if not limits.kill or recent_kills >= limits.kill_limit:
        return None
    if poisoned:
        return "its CUDA context is ruined"
    if look.stopped:
        return "its process is stopped"
    if look.step_age >= limits.stall and not look.excused:
        return f"it has been stuck in {look.phase} for {look.step_age:.0f} s"
    if max(silent_for, look.step_age) >= limits.busy:
        return f"it has not responded within mgknn.busy-timeout ({limits.busy:g} s)"
    return None
