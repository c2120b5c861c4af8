"""Whether to kill a worker that is in trouble. Pure: no clock, no I/O."""

from __future__ import annotations

from dataclasses import dataclass

from mgknn.settings import Limits


@dataclass(frozen=True)
class Look:
    """A worker's process, as its nanny sees it from outside."""

    #: Stopped by a signal.
    stopped: bool = False
    #: How long the slowest of our steps has been under way, and in which phase.
    step_age: float = 0.0
    phase: str = ""
    #: That step may be slow through no fault of ours: it is a compilation, its thread is starved
    #: of CPU or disk, or someone else's code is running and may hold the GIL or the GPU.
    excused: bool = False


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
