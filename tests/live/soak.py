"""``python -m tests.soak writers``: a fault in every phase of a commit and of a compaction."""

import itertools
import random
import sys
import tempfile
import time
from pathlib import Path

import dask

import mgknn
from tests.faults import injection
from tests.live import served, traffic
from tests.support import another_client, plain_cluster, wait_until

#: A call that takes this many seconds is taken to hang.
HANG = 120
#: With one worker, who dies. Whoever does not is killed a moment later.
VICTIMS = [("client",), ("scheduler",), ("client", "scheduler", "worker")]


def _share(options, cases):
    cases = list(cases)
    random.Random(options.seed).shuffle(cases)
    return cases[options.part :: options.parts][: options.count]


def _strike_workers(options, scratch, folder):
    """Under two writers, two readers and a compaction every half second."""
    phases = [*traffic.PHASES, "load" if folder else "mirror"]
    cases = _share(options, itertools.product([injection.kill, injection.freeze], phases))
    place = {"device": options.device}
    with plain_cluster(3) as client, another_client(client) as other:
        client.register_plugin(traffic.MorePhases())
        if folder:
            traffic.build(device="cpu").save(folder)
            index = mgknn.load(folder, writable=True, client=client, **place)
        else:
            index = traffic.build(client=client, **place)
        index.publish("shop")
        handles, slowest = [index, mgknn.attach("shop", client=other)], 0
        with traffic.Traffic(handles, handles, compacting=index) as busy:
            for fault, phase in cases:
                trap = injection.Trap(client, scratch, phase, fault)
                wait_until(lambda: trap.sprung, HANG)  # noqa: B023
                rounds = [*busy.rounds]
                wait_until(lambda: busy.has_gone_on_since(rounds), HANG)  # noqa: B023
                slowest = max(slowest, delay := time.monotonic() - trap.time)
                print(f"{fault.__name__} in {phase}, {delay:.2f} s", file=sys.stderr)
                wait_until(lambda: not injection.alive(trap.pid), HANG)  # noqa: B023
                injection.restore(client)
        writes, answers = sum(busy.done), sum(busy.rounds[2:4])
        print(
            f"{'A' if folder else 'No'} folder: {len(cases)} faults of workers, {writes} writes, "
            f"{answers} answers checked; all callers had gone on within {slowest:.1f} s"
        )
        if folder:
            traffic.check(traffic.ask(mgknn.load(folder, device="cpu")), busy.done, busy.done)


def _strike_the_rest(options, scratch):
    traffic.build(device="cpu").save(folder := scratch / "served")
    cases, done = _share(options, itertools.product(VICTIMS, traffic.PHASES)), 0
    for life, case in enumerate([*cases, ()]):
        done = served.one_life(scratch / f"life-{life}", folder, done, options.device, *case)
        print(*case, f"step {done}", file=sys.stderr)
    print(f"{len(cases)} deaths of the scheduler, the client or every process; {done} writes kept")


def run(options):
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        settings = {"mgknn.stall-timeout": options.stall, "mgknn.kill-limit": 10_000}
        with dask.config.set({**settings, "temporary-directory": name}):
            _strike_workers(options, scratch, scratch / "index")
            _strike_workers(options, scratch, None)
        _strike_the_rest(options, scratch)
    return []
