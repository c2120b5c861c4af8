"""The pure decisions, over generated sequences of events and with no cluster."""

import math
from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mgknn
from mgknn.cluster.client import retry
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.messages import Column, Look, Report, Spec
from mgknn.cluster.scheduler.killing import reason_to_kill
from mgknn.cluster.scheduler.placement import outgrown, place
from mgknn.cluster.scheduler.roster import Entry, Roster, Seat
from mgknn.search.metrics import Metric
from mgknn.settings import Limits

LIMITS = Limits(stall=10, recovery=0.5, busy=300, kill=True, kill_limit=5)
WORKERS = list("abcdef")


def spec(n_shards, replicas=2, n_rows=1000):
    rows = Column((3,), np.dtype("f4"))
    return Spec("index", Metric("euclidean"), "cpu", replicas, n_rows, n_shards, rows, {})


@given(n_rows=st.integers(1, 2**45), n_shards=st.integers(1, 50))
def test_shards_are_even_and_cover_every_row_once(n_rows, n_shards):
    starts, stops = zip(*map(spec(n_shards, n_rows=n_rows).span, range(n_shards)), strict=True)
    assert (starts[0], starts[1:], stops[-1]) == (0, stops[:-1], n_rows)
    assert np.ptp(np.subtract(stops, starts)) <= 1


@settings(max_examples=200)
@given(rng=st.randoms(use_true_random=True), n_shards=st.integers(1, 6), seed=st.integers())
def test_retries_end_and_count_each_shard_once(rng, n_shards, seed):
    rng.seed(seed)
    history, crashes = retry.History(), 0
    kinds = rng.sample([kind for kind in Kind if kind is not Kind.REFUSED], rng.randint(1, 6))
    counted = retry.CRASH_BUDGET + retry.ERROR_BUDGET
    for _ in range(counted * (math.ceil(LIMITS.recovery / retry.PAUSE) + 2)):
        choices = {
            s: tuple(rng.sample(WORKERS, rng.choice([0, 1, 2, 2, 3]))) for s in range(n_shards)
        }
        missing = {s: rng.random() / 2 for s in choices if not choices[s] and rng.random() < 0.3}
        step = retry.decide(history, choices, missing, rng.randint(0, 4), spec(n_shards), LIMITS)
        if isinstance(step, Exception):
            assert isinstance(step, mgknn.ClusterError)
            assert isinstance(step, mgknn.WorkerCrashError) == (crashes == retry.CRASH_BUDGET)
            assert missing or not isinstance(step, mgknn.DataLostError)
            return
        if step is None:
            history = history.after_wait(0, LIMITS)
            continue
        assigned = [(shard, worker) for worker, some in step.shards_of.items() for shard in some]
        assert sorted(shard for shard, _ in assigned) == list(range(n_shards))
        for shard, worker in assigned:
            assert worker in choices[shard]
            assert worker not in {fault.worker for fault in history.errors}
        assert step.alone == (crashes > 0)
        fault = Fault(rng.choice(kinds), rng.choice(list(step.shards_of)))
        crashes += fault.kind in (Kind.CRASHED, Kind.STALLED)
        history = history.after_fault(fault, 0, LIMITS)
    pytest.fail("the retries did not end")


memberships = st.dictionaries(
    st.sampled_from(WORKERS), st.sampled_from(["h1", "h2", "h3"]), min_size=1
)


@settings(max_examples=200)
@given(st.lists(memberships, min_size=1, max_size=6), st.integers(1, 14), st.integers(1, 4))
def test_placement_is_even_spread_and_steady(sequence, n_shards, replicas):
    placed = ((),) * n_shards
    for hosts in sequence:
        placed = place(placed, hosts, [set(seats) for seats in placed], replicas)
        served = Counter(dict.fromkeys(hosts, 0))
        served.update(seats[0] for seats in placed)
        assert served.keys() == hosts.keys()
        assert max(served.values()) - min(served.values()) <= 1
        for seats in placed:
            assert len(set(seats)) == len(seats) == min(replicas, len(hosts))
            assert len({hosts[s] for s in seats}) == min(replicas, len(set(hosts.values())))
        assert place(placed, hosts, [set(seats) for seats in placed], replicas) == placed


class Simulation:
    """A roster whose workers carry out their orders when told to."""

    def __init__(self, n_shards, replicas):
        self.roster, self.now = Roster(), 0.0
        self.keys = frozenset(("index", shard) for shard in range(n_shards))
        self.roster.entries["index"] = Entry("owner", True, spec(n_shards, replicas))
        self.roster.seats["a"] = Seat("a", "h0", "a", "a", report=Report(held=self.keys))
        self.roster.replan(self.now, LIMITS)

    def copies(self):
        return Counter(key for seat in self.roster.seats.values() for key in seat.report.held)

    def happen(self, event, name):
        seats = self.roster.seats
        if event == "join":
            seat = seats.setdefault(name, Seat(name, f"h{ord(name) % 2}", name))
            seat.address, seat.down_since = name, None
        elif event == "wait":
            self.now += 6
        elif name in seats and seats[name].up and event == "obey":
            self.obey(seats[name])
        elif name in seats and seats[name].up:
            seats[name].down_since = self.now
            seats[name].address = None if event == "crash" else name
        self.roster.replan(self.now, LIMITS)

    def obey(self, seat):
        orders, report, before = self.roster.orders(seat), seat.report, self.copies()
        for key, sources in orders.fetch.items():
            assert all(key in self.roster.seats[source].report.held for source in sources)
        held = report.held.union(orders.fetch) - orders.drop
        seat.report = replace(
            report, held=held, serving=(report.serving | orders.serve) & held - orders.rest
        )
        assert self.copies().keys() == before.keys(), "a last copy was dropped"


@settings(max_examples=200)
@given(
    events=st.lists(
        st.tuples(
            st.sampled_from(["join", "join", "obey", "obey", "obey", "crash", "freeze", "wait"]),
            st.sampled_from(WORKERS[:4]),
        ),
        max_size=50,
    ),
    n_shards=st.integers(1, 8),
    replicas=st.integers(1, 3),
)
def test_repair_drops_no_last_copy_and_comes_to_rest(events, n_shards, replicas):
    world = Simulation(n_shards, replicas)
    for event in events:
        world.happen(*event)
    for name in WORKERS[:4]:
        world.happen("join", name)
    surviving = world.copies().keys()
    for name in WORKERS[:4] * 4:
        world.happen("obey", name)
    assert world.copies() == dict.fromkeys(surviving, replicas)
    seats = world.roster.seats.values()
    assert Counter(key for s in seats for key in s.report.serving) == dict.fromkeys(surviving, 1)
    assert {("index", s) for s in world.roster.route("index", 0).missing} == world.keys - surviving
    for orders in map(world.roster.orders, seats):
        assert not any([orders.fetch, orders.serve, orders.rest, orders.drop])


@settings(max_examples=200)
@given(
    events=st.lists(
        st.tuples(
            st.sampled_from(["join", "obey", "obey", "crash", "freeze", "wait", "wait"]),
            st.sampled_from(WORKERS[:4]),
        ),
        max_size=50,
    ),
    n_shards=st.integers(1, 8),
    blind=st.sets(st.sampled_from(WORKERS[:4]), max_size=3),
)
def test_lost_shards_are_read_again_by_a_seat_that_can(events, n_shards, blind):
    world = Simulation(n_shards, 2)
    entry = world.roster.entries["index"]
    entry.origin = range(n_shards)
    everyone = WORKERS[:4]
    for event, name in [*events, *product(["join"], everyone), *product(["obey"], everyone * 12)]:
        seat = world.roster.seats.get(name)
        if event == "obey" and seat and seat.up and (restore := world.roster.orders(seat).restore):
            assert all(
                key[1] == part and not world.roster.holders(key) for key, part in restore.items()
            )
            if name in blind:
                entry.unreadable[name] = world.now, Fault(Kind.REFUSED)
            else:
                seat.report = replace(seat.report, held=seat.report.held.union(restore))
            world.roster.replan(world.now, LIMITS)
        world.happen(event, name)
    assert world.copies() == dict.fromkeys(world.keys, 2)
    assert not any([entry.readers, entry.unreadable, world.roster.route("index", 0).missing])


@given(st.lists(st.integers(1, 40), min_size=1))
def test_a_served_index_is_cut_anew_only_to_even_out_more_workers(counts):
    n_shards, cut_for = 2, 1
    for n_workers in counts:
        if outgrown(n_shards, cut_for, n_workers):
            assert n_workers > cut_for
            n_shards, cut_for = 2 * n_workers, n_workers
        assert not outgrown(n_shards, cut_for, n_workers)
        assert n_workers < cut_for or math.ceil(n_shards / n_workers) <= 1.25 * n_shards / n_workers


@pytest.mark.parametrize(
    ("look", "poisoned", "silent_for", "reason"),
    [
        (Look(stopped=True), False, 0, "stopped"),
        (Look(step_age=11, phase="merge"), False, 0, "stuck in merge"),
        (Look(), True, 0, "CUDA context"),
        (Look(), False, 299, None),
        (Look(step_age=299, excused=True), False, 280, None),
        (Look(step_age=301, excused=True), False, 0, "busy-timeout"),
        (Look(), False, 301, "busy-timeout"),
    ],
)
def test_when_a_worker_is_killed(look, poisoned, silent_for, reason):
    given_reason = reason_to_kill(look, poisoned, silent_for, 4, LIMITS)
    assert given_reason is None if reason is None else reason in given_reason
    assert reason_to_kill(look, poisoned, silent_for, 5, LIMITS) is None
    assert reason_to_kill(look, poisoned, silent_for, 0, replace(LIMITS, kill=False)) is None


def test_after_an_exception_a_copy_that_is_on_its_way_is_waited_for():
    spec = Spec("index", Metric("euclidean"), "cpu", 2, 10, 1, Column((1,), np.dtype("f4")), {})
    history = retry.History().after_fault(Fault(Kind.RAISED, "a", detail="cause"), 0, LIMITS)

    def decide(history, holders, n_workers):
        return retry.decide(history, {0: holders}, {}, n_workers, spec, LIMITS)

    assert decide(history, ("a",), 2) is None
    assert decide(history, ("a", "b"), 2).shards_of == {"b": (0,)}
    assert "cause" in str(decide(history, ("a",), 1))
    assert "cause" in str(decide(history.after_wait(LIMITS.recovery, LIMITS), ("a",), 2))
