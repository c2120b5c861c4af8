"""The long fault runs that are too slow, or too dependent on time, for the test suite.

    python -m tests.soak matrix     every fault in every phase, at the default timeouts
    python -m tests.soak random     seeded random faults under concurrent clients
    python -m tests.soak writers    workers, scheduler and client killed under writes
    python -m tests.soak exits      scripts that must end cleanly

In the first two, workers also join and are retired.
A fault's delay is the longest call of the two "query" users: the one under way, or the next.
"""

import argparse
import logging
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import dask
import numpy as np
import psutil

from tests import transports
from tests.faults import exits, footprint, injection
from tests.faults.injection import Trap, alive, pids
from tests.faults.problem import Problem
from tests.live import soak as writers
from tests.oracle import assert_identical
from tests.support import another_client, plain_cluster, search_until_grouped, wait_until

PHASES = ["store", "copy", "repair", "load", "search", "idle"]
SIGNALS = {injection.segfault: signal.SIGSEGV, injection.kill: signal.SIGKILL}
SIGNALS[injection.freeze] = signal.SIGSTOP
STALLS = [*injection.STALLS, injection.endless_kernel]
#: Their victims live on.
EXCEPTIONS = [injection.exception, injection.allocation_fails]
#: A call that takes this many seconds is taken to hang.
HANG = 120
#: So many times the usual queries are shared out among all the groups.
LARGE = 2000
#: Seconds for which a fault waits for an index to have several groups again.
REGROUPING = 5
#: Live Python allocations that come and go, and those that Dask may keep from each dead worker.
CHURN, PER_FAULT = 4000, 25
#: Dask's histories are bounded, but take many minutes to fill, and would hide a leak meanwhile.
NO_HISTORIES = {
    "distributed.admin.log-length": 10,
    "distributed.admin.low-level-log-length": 0,
    "distributed.admin.system-monitor.log-length": 10,
    "distributed.diagnostics.computations.max-history": 1,
    "distributed.scheduler.dashboard.tasks.task-stream-length": 10,
    "distributed.scheduler.events-cleanup-delay": "1s",
    "distributed.worker.profile.enabled": False,
}


class User(threading.Thread):
    """A client of its own, which repeats one kind of call and checks every answer."""

    #: An index that lasts for the whole run.
    witness = None

    def __init__(self, kind, client, problem):
        super().__init__(daemon=True)
        self.kind, self.client, self.problem = kind, client, problem
        self.model, self.stopping = problem.fit(client), threading.Event()
        self.calls, self.failures = [], []
        self.count, self.calling = 0, threading.Lock()

    def call(self):
        if self.kind == "lazy":
            self.problem.check_lazy(self.client, self.problem.lazy_result(self.model))
        elif self.kind == "fit":
            self.problem.close()
            self.problem.check(self.problem.fit(self.client, lazy=self.count % 2))
        else:
            self.problem.check(self.model)

    def run(self):
        while not self.stopping.wait(0.02):
            with self.calling:
                began = time.monotonic()
                try:
                    self.call()
                except Exception as error:
                    self.failures.append(f"{self.kind}: {type(error).__name__}: {error}")
                    print(self.failures[-1], file=sys.stderr)  # The run may never reach its report.
                    self.explain()
                self.calls = [*self.calls[-499:], (began, time.monotonic())]
                self.count += 1

    def explain(self):
        """What the scheduler makes of the workers, and what it has done lately."""
        status = self.witness.status()
        states = {worker: facts["state"] for worker, facts in status["workers"].items()}
        print(states, *status["events"][-10:], sep="\n", file=sys.stderr)

    @contextmanager
    def resting(self):
        assert self.calling.acquire(timeout=HANG), f"a {self.kind} call hangs"
        self.calls = []  # Or they would count as growth.
        try:
            yield
        finally:
            self.calling.release()

    def first_call_after(self, moment):
        """Waits for it. Returns the longest of it and the call that spanned the moment."""
        wait_until(lambda: self.calls and self.calls[-1][0] > moment, HANG)
        recent = [end - began for began, end in self.calls if end > moment]
        return max(recent[:2])


class Soak:
    """One worker is never struck, so that growth in a long-lived worker would show."""

    def __init__(self, client, users, folder, grouped):
        self.client, self.users, self.folder, self.grouped = client, users, Path(folder), grouped
        self.spared = min(pids(client).values())
        #: Processes, by their worker's address and id. In a long run, ids alone come round again.
        self.struck = {}
        #: All that have been up, likewise.
        self.seen = set()
        self.delays, self.tally, self.rotations = defaultdict(list), Counter(), 0
        #: The sizes of the groups at each fault, of the index that has most.
        self.arrangements = Counter()

    def healthy(self):
        up = self.users[0].model.index_.status()["workers"]
        usable = {w: pid for w, pid in pids(self.client).items() if (w, pid) not in self.struck}
        found = {w: pid for w, pid in usable.items() if up.get(w, {}).get("state") == "up"}
        self.seen.update(found.items())
        return found

    def groups(self):
        """Under a cap, whichever lasting index first earns cached copies has them."""
        indexes = [user.model.index_ for user in self.users if user.kind != "fit"]
        return max((index.status()["groups"] for index in indexes), key=len)

    def strike(self, fault, phase, rng, healthy):
        """Once `healthy` workers are up. Returns whether the phase came up in time."""
        workers = wait_until(lambda: len(found := self.healthy()) >= healthy and found, HANG)
        worker, pid = rng.choice(sorted(item for item in workers.items() if item[1] != self.spared))
        process, end = psutil.Process(pid), time.monotonic() + REGROUPING * self.grouped
        wait_until(lambda: len(self.groups()) > 1 or time.monotonic() > end)
        groups = self.groups()
        if phase == "idle":
            os.kill(pid, SIGNALS[fault])
            moment = time.monotonic()
        else:
            try:
                trap = Trap(self.client, self.folder, phase, fault, [worker])
            except OSError:  # The worker has gone, for which the report fails the run.
                return False
            end = time.monotonic() + 20
            wait_until(lambda: trap.sprung or time.monotonic() > end)
            trap.disarm()
            if not trap.sprung:
                return False
            moment = trap.time
        if fault not in EXCEPTIONS:
            self.struck[worker, pid] = process
        delay = max(user.first_call_after(moment) for user in self.users if user.kind == "query")
        self.delays["stall" if fault in STALLS else "crash or exception"].append(delay)
        self.tally[phase] += 1
        self.arrangements["+".join(str(len(group)) for group in groups)] += 1
        print(f"{self.tally.total()}: {fault.__name__} in {phase}, {delay:.2f} s", file=sys.stderr)
        return True

    def rotate(self, rng):
        """A worker joins, and shares the searches. Then another is retired."""
        cluster, began = self.client.cluster, time.monotonic()
        old = wait_until(
            lambda: len(found := self.healthy()) == len(cluster.workers) and found, HANG
        )
        cluster.scale(len(old) + 1)

        def newcomer_answers():
            """The users' own calls are small, and so each keeps to one group."""
            model, problem = self.users[0].model, self.users[0].problem
            found = model.kneighbors(np.tile(problem.Q, (LARGE, 1)))
            assert_identical(found, [np.tile(part, (LARGE, 1)) for part in problem.neighbors])
            workers = model.index_.status()["workers"].items()
            return any(facts["answered"] for worker, facts in workers if worker not in old)

        wait_until(newcomer_answers, HANG)
        name, nanny = rng.choice([n for n in cluster.workers.items() if n[1].pid != self.spared])
        self.struck[nanny.worker_address, nanny.pid] = psutil.Process(nanny.pid)
        cluster.sync(cluster.scale_down, [name], callback_timeout=HANG)
        for user in self.users:
            user.first_call_after(time.monotonic())
        self.rotations += 1
        print(f"a worker joined and one left, in {time.monotonic() - began:.1f} s", file=sys.stderr)

    def run_in_both(self, function):
        """In this process, and on the spared worker."""
        spared = [worker for worker, pid in pids(self.client).items() if pid == self.spared]
        (there,) = self.client.run(function, workers=spared).values()
        return {"scheduler": function(), "worker": there}

    def usage(self):
        """Memory and descriptors at rest, of this process (clients, scheduler and nannies) and of
        the spared worker; and the disk that copies take."""
        wait_until(lambda: len(self.healthy()) == len(pids(self.client)), HANG)
        for user in self.users:
            user.first_call_after(time.monotonic())
        with ExitStack() as stack:
            for user in self.users:
                stack.enter_context(user.resting())
            # Cached copies and NCCL's groups come and go, so they are counted as gone.
            self.client.run(injection.dissolve_group)
            stack.enter_context(dask.config.set({"mgknn.cache-size": 0}))
            for user in self.users[:-1]:
                wait_until(lambda: len(user.model.index_.status()["groups"]) == 1, HANG)  # noqa: B023
            time.sleep(3)  # For them, and the last call's tasks and timers, to go.
            used = {"disk MiB": round(disk_usage(self.folder) / 2**20, 1)}
            for process, figures in self.run_in_both(footprint.measure).items():
                used |= {f"{process} {name}": figure for name, figure in figures.items()}
        return used

    def report(self):
        print(f"{self.tally.total()} faults: {dict(self.tally)}")
        print(f"workers that joined, each for one that was retired: {self.rotations}")
        print(f"workers in each group: {dict(self.arrangements)}")
        for kind, delays in sorted(self.delays.items()):
            figures = f"median {statistics.median(delays):.2f} s, worst {max(delays):.2f} s"
            print(f"delay after a {kind} ({len(delays)}): {figures}")
        print("calls checked:", *(f"{user.count} {user.kind}" for user in self.users))
        problems = [failure for user in self.users for failure in user.failures]
        unstruck = self.seen - self.struck.keys() - pids(self.client).items()
        problems += [f"worker {worker} ended without being struck" for worker, _ in unstruck]
        left = [each.pid for each in self.struck.values() if each.is_running() and alive(each.pid)]
        return problems + [f"process {pid} was not replaced" for pid in left]


def disk_usage(folder):
    total = 0
    for root, _, names in os.walk(folder):
        for name in names:
            try:
                total += os.stat(Path(root, name)).st_size * ("mgknn-" in Path(root).parent.name)
            except FileNotFoundError:
                continue
    return total


@contextmanager
def soaking(options, n_workers, settings, spans=True):
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        settings = {**settings, "mgknn.kill-limit": 10_000, "temporary-directory": folder}
        stack.enter_context(dask.config.set(settings))
        stack.enter_context(injection.as_if_large())
        client = stack.enter_context(plain_cluster(n_workers))
        if not spans:
            client.run_on_scheduler(footprint.turn_spans_off)
        users = []
        for seed, kind in enumerate(["query", "query", "lazy", "fit"]):
            own = stack.enter_context(another_client(client))
            users.append(User(kind, own, Problem(options.device, seed=seed)))
        # The user who keeps fitting never earns a cached copy, and so searches on all the workers.
        halves = Problem.room_for_half(users[0].model)
        cache_size = {"one": None, "two": halves, "all": 0}[options.group]
        stack.enter_context(dask.config.set({"mgknn.cache-size": cache_size}))
        if (n_groups := {"one": n_workers, "two": n_workers // 2, "all": 1}[options.group]) > 1:
            # A cap leaves room for the copies of one index.
            for user in users[: 1 if cache_size else -1]:
                search_until_grouped(user.model.index_, user.problem.Q, n_groups)
        for user in users:
            user.witness = users[0].model.index_
            user.start()
        try:
            yield Soak(client, users, folder, grouped=n_groups > 1)
        finally:
            for user in users:
                user.stopping.set()
            for user in users:
                user.join(HANG)


def combinations(device):
    faults = [*injection.CRASHES, *injection.STALLS, *EXCEPTIONS]
    faults += injection.GPU_FAULTS * (device == "gpu")
    phases = [*PHASES, *(["broadcast", "exchange"] if transports.is_nccl() else ["merge"])]
    return [(f, phase) for f in faults for phase in phases if phase != "idle" or f in SIGNALS]


def matrix(options):
    rng, cases = random.Random(options.seed), combinations(options.device)
    cases = [(fault, phase) for fault, phase in cases if options.stalls or fault not in STALLS]
    with soaking(options, 3, {}) as soak:
        for fault, phase in cases[options.part :: options.parts]:
            wait_until(lambda: soak.strike(fault, phase, rng, healthy=3), HANG)  # noqa: B023
        soak.rotate(rng)
        soak.usage()
        problems = soak.report()
    for kind, limit in ("crash or exception", 2), ("stall", 15):
        if max(soak.delays[kind], default=0) > limit:
            problems.append(f"the delay after a {kind} exceeded {limit} s")
    return problems


def random_faults(options):
    rng, choices = random.Random(options.seed), combinations(options.device)
    count = options.count or (50 if options.device == "gpu" else 300)
    settings = {"mgknn.stall-timeout": options.stall, **NO_HISTORIES}
    with soaking(options, 5, settings, spans=False) as soak:
        usages = []
        for target in count // 3, count:
            while soak.tally.total() < target:
                # The next fault need not wait for the last one's victim to be back.
                soak.strike(*rng.choice(choices), rng, healthy=4)
                soak.run_in_both(footprint.forget_task_names)
            soak.rotate(rng)
            usages.append(soak.usage())
        problems = soak.report()
        for name, early in usages[0].items():
            late, faults = usages[1][name], count - count // 3
            print(f"{name}: {early:g} after a third of the faults, {late:g} at the end")
            # Connection pools, and the index that is being refitted, come and go.
            spare = 20 if "descriptors" in name else 1 if "disk" in name else 0
            leaks = "allocations" in name and late - early > CHURN + PER_FAULT * faults
            if leaks or late > 1.15 * early + spare:
                problems.append(f"{name} grew")
        for user in soak.users:
            user.stopping.set()
            user.join(HANG)
            user.problem.close()
        wait_until(lambda: not disk_usage(soak.folder))
    return problems


def clean_exits(options):
    def run(seed):
        with tempfile.TemporaryDirectory() as folder:
            wrong = exits.run(seed, options.device, folder)
        print(f"seed {seed}: {'failed' if wrong else 'clean'}", file=sys.stderr)
        return wrong and f"seed {seed}: {wrong}"

    seeds = range(options.seed, options.seed + (options.count or 50))
    with ThreadPoolExecutor(options.jobs) as pool:
        problems = [problem for problem in pool.map(run, seeds) if problem]
    print(f"{len(seeds) - len(problems)} of {len(seeds)} scripts ended cleanly")
    return problems


def main():
    runs = {"matrix": matrix, "random": random_faults, "exits": clean_exits}
    runs["writers"] = writers.run
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", choices=runs)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument(
        "--group", choices=["one", "two", "all"], default="one", help="workers that an index needs"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, help="of faults or scripts")
    parser.add_argument("--stall", default="2s", help="random: the stall timeout")
    parser.add_argument("--jobs", type=int, default=max(1, os.cpu_count() // 2), help="exits")
    parser.add_argument("--parts", type=int, default=1, help="matrix: split it into this many")
    parser.add_argument("--part", type=int, default=0, help="matrix: and run this one")
    parser.add_argument(
        "--no-stalls", dest="stalls", action="store_false", help="matrix: crashes and exceptions"
    )
    parser.add_argument("--transport", choices=transports.NAMES, default="tcp")
    options = parser.parse_args()
    os.environ[transports.VARIABLE] = options.transport
    transports.raise_loopback()
    logging.disable(logging.WARNING)
    problems = runs[options.run](options)
    print(*problems or ["OK"], sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
