"""Whether, and where, to try a request again. Pure: no clock, no I/O."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from mgknn.cluster.protocol.faults import CRASH_BUDGET, PAUSE, Fault, Kind
from mgknn.cluster.protocol.messages import Attempt, Group
from mgknn.cluster.protocol.spec import Spec
from mgknn.errors import ClusterError, DataLostError, WorkerCrashError
from mgknn.settings import Limits

#: A request's third attempt that raises is its last, even if there are copies left to try.
ERROR_BUDGET = 3
#: Seconds allowed for connecting at first; each miss doubles it.
FIRST_CONNECT = 0.5


@dataclass(frozen=True)
class History:
    """What has happened to one request."""

    crashes: tuple[Fault, ...] = ()
    errors: tuple[Fault, ...] = ()
    #: Attempts that no worker took on.
    misses: int = 0
    #: Seconds lost to waiting and to misses since the last crash or error.
    waited: float = 0.0
    #: Workers to avoid while there are others.
    shunned: frozenset[str] = frozenset()
    last: Fault | None = None

    def after_wait(self, seconds: float, limits: Limits) -> History:
        return replace(self, waited=self.waited + max(PAUSE, min(seconds, limits.stall)))

    def after_fault(self, fault: Fault, seconds: float, limits: Limits) -> History:
        new = replace(self, shunned=self.shunned | {fault.worker}, last=fault)
        if fault.kind in (Kind.CRASHED, Kind.STALLED):
            return replace(new, crashes=(*self.crashes, fault), waited=0.0)
        if fault.kind is Kind.RAISED:
            return replace(new, errors=(*self.errors, fault), waited=0.0)
        return replace(new.after_wait(seconds, limits), misses=self.misses + 1)


def decide(
    history: History,
    choices: Iterable[tuple[int, tuple[str, ...]]],
    missing: Mapping[int, float],
    n_workers: int,
    spec: Spec,
    limits: Limits,
    groups: Iterable[Group] = (),
) -> Attempt | ClusterError | None:
    """The next attempt, given each wanted shard's workers; or the error; or None, to wait.

    It goes to the first of the `groups` that has no worker to avoid, if there is one.
    """
    if len(history.crashes) >= CRASH_BUDGET:
        attempts = "; ".join(fault.headline for fault in history.crashes)
        return WorkerCrashError(
            f"All {CRASH_BUDGET} attempts ended in a crash or a stall: {attempts}. The index is "
            "intact. See those workers' logs for the cause, and their memory limits."
        )
    erred = {fault.worker for fault in history.errors}
    out_of_time = history.waited >= limits.recovery
    connect = min(limits.stall, FIRST_CONNECT * 2 ** min(history.misses, 10))
    groups = groups if spec.n_shards else list(groups)
    sound = next(filter(history.shunned.isdisjoint, groups), None)
    if sound and not out_of_time and len(history.errors) < ERROR_BUDGET:
        return Attempt(sound, alone=bool(history.crashes), connect=connect)
    holders = dict(choices)
    tried = [workers for workers in holders.values() if workers and erred.issuperset(workers)]
    # A copy that is down just now, or that another worker is about to get, is worth waiting for.
    exhausted = any(out_of_time or len(w) >= min(spec.replicas, n_workers) for w in tried)
    if exhausted or len(history.errors) >= ERROR_BUDGET:
        return ClusterError(
            f"No other worker could take over after {str(history.errors[-1]).rstrip()}\n"
            "Remove that cause, or restart that worker, and call again."
        )
    stranded = [shard for shard, workers in holders.items() if not workers]
    gone = [shard for shard in stranded if shard in missing]
    if n_workers and gone and (out_of_time or max(missing[s] for s in gone) >= limits.recovery):
        rows = ", ".join(f"{start} to {stop - 1}" for start, stop in map(spec.span, gone))
        advice = "Fit again, with more replicas if workers often leave."
        if spec.origin:
            advice = f"Reloading from {spec.origin} failed; the index's status() says why."
        return DataLostError(
            f"Every copy of rows {rows} (shards {', '.join(map(str, gone))}) is gone with the "
            f"workers that held it. {advice}"
        )
    if out_of_time:
        what = f"shards {', '.join(map(str, stranded))}" if stranded else "the request"
        last = f" Last, {history.last.headline}." if history.last else ""
        return ClusterError(
            f"No healthy worker could serve {what} within mgknn.recovery-timeout "
            f"({limits.recovery:g} s).{last} Check that the workers are running and reachable."
        )
    if stranded or tried:
        return None
    if not spec.n_shards:  # Then any worker will do.
        best = min(groups, key=lambda group: not erred.isdisjoint(group), default=None)
        return Attempt(best, alone=bool(history.crashes), connect=connect) if best else None
    shards_of: dict[str, tuple[int, ...]] = {}
    for shard, workers in holders.items():
        worker = min(workers, key=lambda w: (w in erred, w in history.shunned))
        shards_of[worker] = (*shards_of.get(worker, ()), shard)
    return Attempt(shards_of, alone=bool(history.crashes), connect=connect)
