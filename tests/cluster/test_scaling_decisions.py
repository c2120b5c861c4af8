"""Groups, cached copies and the sharing out of queries, as pure decisions with no cluster."""

import heapq
import threading
from dataclasses import replace
from unittest.mock import patch

import dask
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mgknn.cluster.client.shares import Shares, Sizes, batch_sizes
from mgknn.cluster.protocol import costs
from mgknn.cluster.protocol.messages import Batch, Route
from mgknn.cluster.protocol.spec import Column
from mgknn.cluster.scheduler import groups, routes, status
from mgknn.cluster.scheduler.entry import Entry
from mgknn.cluster.worker.queues import FairQueue, Turns
from mgknn.search.devices import Device
from mgknn.search.query_types import Nearest
from mgknn.settings import cache_size
from tests.cluster.simulation import GPU, LIMITS, Simulation, spec
from tests.support import wait_until

CPU = Device("cpu")
EIGHT = list("abcdefgh")
INDEX = spec(16, n_rows=16 * 2**20)
SHARD = INDEX.loaded_bytes(on_cpu=False)


def cluster(shards_that_fit=1000, hosts="h" * 8):
    """Copies leave a tenth of a GPU free."""
    world = Simulation(capacity=int((shards_that_fit + 0.01) * SHARD / 0.9))
    for name, host in zip(EIGHT, hosts, strict=False):
        world.join(name, host)
    return world, world.fit(INDEX)


def groups_of(world, entry):
    return sorted("".join(sorted(group)) for group in world.state.route(entry, world.now).groups)


def busy(world, index="index"):
    world.search(100, index)
    world.settle()


@pytest.mark.parametrize(
    ("shards_that_fit", "sizes"), [(16, [1] * 8), (8, [2] * 4), (6, [4, 4]), (3, [8]), (2, [8])]
)
def test_groups_are_as_small_as_memory_allows(shards_that_fit, sizes):
    world, entry = cluster(shards_that_fit)
    busy(world)
    assert [len(group) for group in groups_of(world, entry)] == sizes
    assert max(map(world.used, EIGHT)) <= 0.9 * world.capacity


def test_groups_form_within_a_host():
    world, entry = cluster(8, hosts="xyxyxyxy")
    busy(world)
    found = groups_of(world, entry)
    assert [{world.members[name].host for name in group} for group in found] == [{"x"}, {"y"}] * 2


@given(
    st.dictionaries(
        st.sampled_from(EIGHT), st.tuples(st.sampled_from("xyz"), st.integers(0, 12)), min_size=1
    ),
    st.integers(1, 12),
)
def test_no_worker_is_in_two_groups_or_beyond_its_room(workers, n_shards):
    hosts, room = ({name: facts[i] for name, facts in workers.items()} for i in (0, 1))
    formed = groups.form(hosts, room, n_shards)
    members = [name for group in formed for name in group]
    assert len(members) == len(set(members))
    for group in formed:
        shares = groups.assign(group, {}, dict.fromkeys(group, frozenset()), n_shards)
        assert sorted(shard for share in shares.values() for shard in share) == [*range(n_shards)]
        assert all(len(share) <= room[name] for name, share in shares.items())


def test_copies_are_made_once_the_searches_repay_them():
    world, entry = cluster()
    cost = costs.copying(INDEX, False, 12, 14)
    for _ in range(3):
        world.search(cost / 4)
    assert not entry.groups
    world.search(cost / 2)
    assert len(entry.groups) == 8
    # No search waits for them.
    assert groups_of(world, entry) == ["abcdefgh"]
    world.settle()
    assert groups_of(world, entry) == EIGHT


def test_one_large_search_repays_them_in_advance():
    world, entry = cluster()
    world.search(0.001, ahead=10)
    assert len(entry.groups) == 8


def test_the_setting_caps_them():
    world, entry = cluster()
    world.cache_size = 6 * SHARD
    busy(world)
    workers = status.status(entry, world.members)["workers"].values()
    assert [worker["cached_bytes"] for worker in workers] == [6 * SHARD] * 8
    world.cache_size = 0
    world.wait(5)
    for name in EIGHT:
        world.sync(name)
    busy(world)
    assert (groups_of(world, entry), set(map(world.used, EIGHT))) == (["abcdefgh"], {2 * SHARD})
    assert set(world.copies().values()) == {INDEX.replicas}


def test_a_fit_that_needs_the_room_gets_it():
    world, entry = cluster(20)
    busy(world)
    world.fit(spec(16, n_rows=2**20, name="small"))
    assert groups_of(world, entry) == EIGHT
    large = world.fit(spec(16, n_rows=8 * INDEX.n_rows, name="large"))
    assert max(map(world.used, EIGHT)) <= world.capacity
    assert groups_of(world, entry) == groups_of(world, large) == ["abcdefgh"]


def test_a_group_loses_a_worker_and_another_joins():
    world, entry = cluster(8)
    busy(world)
    before = world.state.route(entry, world.now)
    world.crash("a")
    after = world.state.route(entry, world.now)
    assert after.version > before.version
    assert after.groups == tuple(group for group in before.groups if "a" not in group)
    world.wait(20)
    world.settle()
    world.join("i", "h")
    world.settle()
    busy(world)
    assert [len(group) for group in groups_of(world, entry)] == [2] * 4


def hosts_of_groups(world, entry):
    found = groups_of(world, entry)
    return sorted("".join(sorted(world.members[name].host for name in each)) for each in found)


def test_workers_left_over_on_two_hosts_stay_with_their_own():
    world, entry = cluster(8, hosts="xxxxyyyy")
    busy(world)
    for name in "ae":
        world.crash(name)
    world.wait(20)
    world.settle()
    busy(world)
    assert hosts_of_groups(world, entry) == ["xxx", "yyy"]
    for name, host in "ix", "jy":
        world.join(name, host)
    world.settle()
    busy(world)
    assert hosts_of_groups(world, entry) == ["xx", "xx", "yy", "yy"]


def test_a_group_spans_hosts_until_one_of_them_has_room():
    world, entry = cluster(8, hosts="wxyz")
    busy(world)
    assert hosts_of_groups(world, entry) == ["wx", "yz"]
    world.join("e", "w")
    world.settle()
    busy(world)
    assert hosts_of_groups(world, entry) == ["ww", "xyz"]


@pytest.mark.parametrize("zero", [0, 0.0, "0", "0B", "0 GB"])
def test_any_zero_turns_the_copies_off(zero):
    with dask.config.set({"mgknn.cache-size": zero}):
        assert cache_size() == 0


def test_status_lists_a_cached_copy_that_stands_in_for_a_durable_one():
    world, entry = cluster(hosts="h" * 4)
    busy(world)
    world.join("e", "h")  # Some durable copies are now to be on it.
    found = status.status(entry, world.members)
    assert found["state"] == "ok"
    assert {len(shard["copies"]) for shard in found["shards"]} == {INDEX.replicas}
    world.cache_size = 0
    world.wait(5)
    for name in "abcd":
        world.sync(name)
    assert min(world.copies().values()) >= INDEX.replicas


def test_copies_that_have_long_been_unused_go():
    world, entry = cluster()
    busy(world)
    world.wait(world.limits.busy - 1)
    assert groups_of(world, entry) == EIGHT
    world.wait(2)
    world.settle()
    assert (groups_of(world, entry), set(map(world.used, EIGHT))) == (["abcdefgh"], {2 * SHARD})


def test_rows_that_stream_leave_no_room_for_copies():
    world, entry = cluster(hosts="hh")
    busy(world)
    world.fit(spec(4, name="streaming"))
    world.has["b"]["streaming"] = replace(world.has["b"]["streaming"], streams=True)
    world.join("b")
    for _ in range(30):
        busy(world)
        world.sync("b")
    assert [action for action, _ in world.events].count("cache") == 2
    # The worker without a copy still has work.
    assert groups_of(world, entry) == ["a", "ab"]


def test_a_worker_that_joins_is_given_no_more_than_its_own_room():
    world = Simulation()
    for name in "ab":
        world.join(name)
    entry = world.fit(replace(INDEX, n_shards=2))
    busy(world)
    world.capacity = SHARD
    world.join("c")
    world.capacity = 2**50
    world.search(100)
    assert not entry.assigned("c")


def test_the_catalog_works_only_on_what_has_changed():
    world, entry = cluster()
    busy(world)
    for name in EIGHT:
        world.sync(name)
    concerned = set()

    def spy(owner, name):
        def noting(entry, *rest, original=getattr(owner, name)):  # noqa: B008
            concerned.add(entry.id)
            return original(entry, *rest)

        return patch.object(owner, name, noting)

    with spy(Entry, "replan"), spy(Entry, "orders"), spy(routes, "route"):
        for name in EIGHT:
            world.search(0.01)
            world.sync(name)
        world.state.route(entry, world.now)
        assert concerned == set()
        world.fit(spec(16, name="another"))
        assert concerned == {"another"}


def share_out(total, speeds, sizes):
    """Each group searches one batch at a time. Returns when they end, and all their batches."""
    shares, everyone = Shares(total, 0.0), [{name: (0,)} for name in EIGHT[: len(speeds)]]
    now, free, running, batches = 0.0, [0.0] * len(speeds), [], []
    while shares.answered < total:
        while given := shares.next_batch(everyone, sizes, now):
            place = everyone.index(given[0])
            free[place] = max(free[place], now) + len(given[1]) / speeds[place]
            heapq.heappush(running, (free[place], given[1].start, given))
            batches.append(given[1])
        now, _, given = heapq.heappop(running)
        shares.finish(*given, now)
    return now, batches


@settings(max_examples=100)
@given(
    total=st.integers(1, 30_000),
    speeds=st.lists(st.floats(0.01, 1), min_size=1, max_size=8),
    least=st.integers(64, 500),
    most=st.integers(500, 5000),
    begins_small=st.booleans(),
)
def test_every_query_is_in_one_batch(total, speeds, least, most, begins_small):
    _, batches = share_out(total, speeds, Sizes(least, most, begins_small))
    assert [query for batch in batches for query in batch] == list(range(total))
    assert all(least <= len(batch) <= most for batch in batches[:-1])


@pytest.mark.parametrize("speeds", [[1] * 8, [0.5] + [1] * 7, [1, 1, 1, 0.25]])
def test_the_groups_finish_together(speeds):
    took, _ = share_out(409_600, speeds, Sizes(1024, 16384))
    assert took < 1.06 * 409_600 / sum(speeds)


def cut(n_queries, groups, here=None):
    """The sizes of the batches that are sent at once, for 128 columns on GPUs."""
    index = replace(spec(16, n_rows=10 * 2**20), rows=Column((128,), np.dtype("f4")))
    queries = np.broadcast_to(np.float32(0), (n_queries, 128))
    route = Route(0, tuple(EIGHT), groups, None, False, GPU, (), ())
    sizes = batch_sizes(route, Batch(index, queries, Nearest(10), LIMITS), groups, here)
    shares = Shares(n_queries, 0.0)
    return [len(some) for _, some in iter(lambda: shares.next_batch(groups, sizes, 0.0), None)]


def test_a_tasks_own_group_takes_its_block_whole():
    everyone = (dict.fromkeys(EIGHT, (0,)),)
    assert cut(12_800, everyone, here="a") == [12_800]
    assert cut(12_800, everyone)[0] < 12_800 / 2


def test_only_a_large_call_is_cut_coarsely_for_many_groups():
    apart = tuple({name: (0,)} for name in EIGHT)
    assert len(cut(2**13, apart)) == 8
    assert min(cut(2**20, apart)) > max(cut(2**13, apart))


def test_a_slow_link_is_given_no_more_than_it_soon_delivers():
    shares, everyone = Shares(10**6, 0.0), [{name: (0,)} for name in EIGHT]
    sizes, now, under_way = Sizes(1000, 16384, window=10_000, seconds=2.5), 0.0, []
    while shares.answered < shares.total:
        while given := shares.next_batch(everyone, sizes, now):
            under_way.append(given)
        assert shares.sent - shares.answered <= 2.5 * 8000 + sizes.least
        now += len(under_way[0][1]) / 8000
        shares.finish(*under_way.pop(0), now)


def test_a_few_queries_use_every_worker_only_on_a_large_index():
    large = spec(16, n_rows=10**8)
    assert costs.worth_spreading(large, CPU, 1, 4)
    assert not costs.worth_spreading(large, CPU, 10_000, 4)
    assert not costs.worth_spreading(large, GPU, 1, 4)
    assert not costs.worth_spreading(spec(16), CPU, 1, 4)


def test_the_caller_that_has_had_least_goes_next():
    queue, order = FairQueue(), []
    for job in ["long"] * 3 + ["short"] * 6:
        queue.put(job, job)
    while queue:
        order.append(job := queue.get())
        queue.done(job, 3 if job == "long" else 1)
    assert order == ["long", *["short"] * 3, "long", *["short"] * 3, "long"]


def test_a_thread_that_gives_up_its_turn_goes_behind_one_that_waits():
    turns, order = Turns(), []
    turns.take()
    other = threading.Thread(target=lambda: (turns.take(), order.append("other"), turns.give_up()))
    other.start()
    wait_until(lambda: turns.contended)
    turns.give_up()
    turns.take()
    other.join()
    assert order == ["other"]


@pytest.mark.parametrize(
    ("total", "lengths"), [(12_000, [8000, 4000]), (30_000, [16_000, 10_000, 4000]), (3000, [3000])]
)
def test_a_lone_groups_last_batch_is_one_of_its_own(total, lengths):
    shares, group, found = Shares(total, 0), {"a": (0,)}, []
    sizes = Sizes(1000, 16_000, begins_small=False, last=4000)
    while given := shares.next_batch([group], sizes, 0):
        found.append(len(given[1]))
        shares.finish(*given, 0)
    assert found == lengths
