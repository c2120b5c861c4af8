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
from mgknn.cluster.protocol.messages import Look, Orders
from mgknn.cluster.protocol.spec import Column, Spec
from mgknn.cluster.scheduler.killing import reason_to_kill
from mgknn.cluster.scheduler.lifetimes import Lifetimes
from mgknn.cluster.scheduler.placement import outgrown, place
from mgknn.search.metrics import Metric
from tests.cluster.simulation import LIMITS, Simulation, spec

WORKERS = list("abcdef")


@given(n_rows=st.integers(1, 2**45), n_shards=st.integers(1, 50))
def test_shards_are_even_and_cover_every_row_once(n_rows, n_shards):
    starts, stops = zip(*map(spec(n_shards, n_rows=n_rows).span, range(n_shards)), strict=True)
    assert (starts[0], starts[1:], stops[-1]) == (0, stops[:-1], n_rows)
    assert np.ptp(np.subtract(stops, starts)) <= 1


@given(st.integers(1, 60), st.integers(1, 60), st.integers(0, 59), st.integers(1, 60))
def test_any_rows_are_found_in_their_shards(n_rows, n_shards, start, count):
    cut, rows = spec(min(n_shards, n_rows), n_rows=n_rows), range(n_rows)[start % n_rows :][:count]
    found = [row for shard, part in cut.overlaps(rows) for row in range(*cut.span(shard))[part]]
    assert found == list(rows)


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
        whole = set(WORKERS).intersection(*choices.values())
        groups = [{worker: tuple(choices)} for worker in sorted(whole) if rng.random() < 0.5]
        facts = missing, rng.randint(0, 4), spec(n_shards), LIMITS
        step = retry.decide(history, choices.items(), *facts, groups)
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


def happen(world, event, name):
    if event == "join":
        world.join(name)
    elif event == "wait":
        world.wait(6)
    elif name in world.up():
        {"obey": world.sync, "crash": world.crash, "freeze": world.freeze}.get(
            event, lambda _: world.search(10)
        )(name)


def one_worker_has_it(n_shards, replicas, origin=()):
    (world := Simulation()).join("a")
    return world, world.fit(spec(n_shards, replicas), origin=origin, first="a")


def events(*kinds):
    return st.lists(st.tuples(st.sampled_from(kinds), st.sampled_from(WORKERS[:4])), max_size=50)


@settings(max_examples=200)
@given(
    events=events("join", "join", "obey", "obey", "obey", "crash", "freeze", "wait", "search"),
    n_shards=st.integers(1, 8),
    replicas=st.integers(1, 3),
)
def test_repair_drops_no_last_copy_and_comes_to_rest(events, n_shards, replicas):
    world, entry = one_worker_has_it(n_shards, replicas)
    for event in events:
        happen(world, *event)
        for group in world.state.route(entry, world.now).groups:
            assert sorted(shard for some in group.values() for shard in some) == [*range(n_shards)]
            for name, shards in group.items():
                assert name in world.up()
                assert world.has[name]["index"].held.issuperset(shards)
    # With no cached copies, only the durable ones are left.
    world.cache_size = 0
    for name in WORKERS[:4]:
        world.join(name)
    for name in WORKERS[:4] * 2:
        world.wait(6)
        world.sync(name)
    world.settle()
    assert world.copies() == dict.fromkeys(range(n_shards), replicas)
    serving = Counter(s for has in world.has.values() for had in has.values() for s in had.serving)
    assert serving == dict.fromkeys(range(n_shards), 1)
    assert not world.state.route(entry, world.now).missing
    assert all(world.state.orders(member) == Orders() for member in world.members.values())


@settings(max_examples=200)
@given(
    events=events("join", "obey", "obey", "crash", "freeze", "wait", "wait"),
    n_shards=st.integers(1, 8),
    blind=st.sets(st.sampled_from(WORKERS[:4]), max_size=3),
)
def test_lost_shards_are_read_again_by_a_worker_that_can(events, n_shards, blind):
    world, entry = one_worker_has_it(n_shards, 2, origin=range(n_shards))
    world.blind = blind
    for event, name in [*events, *product(["join"], WORKERS[:4])]:
        happen(world, event, name)
        if event == "crash" and name in world.members and not world.members[name].address:
            world.has[name] = {}  # Its disk has gone too.
    world.wait(1)
    world.settle()
    assert world.copies() == dict.fromkeys(range(n_shards), 2)
    assert not any([entry.readers, entry.unreadable, world.state.route(entry, world.now).missing])


def test_a_shard_with_no_copy_is_missing_from_the_route():
    world, entry = one_worker_has_it(2, 1)
    world.crash("a")
    world.join("b")
    world.wait(20)
    route = world.state.route(entry, world.now)
    assert (route.missing, route.groups, route.holders) == ({0: 20, 1: 20}, (), ((), ()))


def test_a_release_may_overtake_its_hold():
    (lifetimes := Lifetimes()).begin("index", "owner")
    lifetimes.release("early", until=0)
    lifetimes.hold("index", "early", "client")
    lifetimes.hold("index", "kept", "client")
    lifetimes.disown("index", until=1)
    assert lifetimes.expired(100, lambda _: 0) == []
    lifetimes.release("kept", until=2)
    assert lifetimes.expired(100, lambda _: 0) == ["index"]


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
        return retry.decide(history, [(0, holders)], {}, n_workers, spec, LIMITS)

    assert decide(history, ("a",), 2) is None
    assert decide(history, ("a", "b"), 2).shards_of == {"b": (0,)}
    assert "cause" in str(decide(history, ("a",), 1))
    assert "cause" in str(decide(history.after_wait(LIMITS.recovery, LIMITS), ("a",), 2))
