"""The catalog's state, with workers that exist only as data and obey when told to."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.messages import RESTORE, Demand, Holding, Report, Room
from mgknn.cluster.protocol.spec import Column, Spec
from mgknn.cluster.scheduler.state import ClusterState
from mgknn.search.devices import Device
from mgknn.search.metrics import Metric
from mgknn.settings import Limits

LIMITS = Limits(stall=10, recovery=0.5, busy=300, kill=True, kill_limit=5)
GPU = Device("gpu", "simulated")


def spec(n_shards, replicas=2, n_rows=1000, name="index"):
    rows = Column((3,), np.dtype("f4"))
    return Spec(name, Metric("euclidean"), "auto", replicas, n_rows, n_shards, rows, {})


class Simulation:
    """Each worker has a GPU of `capacity` bytes, and a nanny of the same name."""

    def __init__(self, capacity=2**50, limits=LIMITS):
        self.capacity, self.limits, self.cache_size, self.now = capacity, limits, math.inf, 1.0
        self.events = []
        self.state = ClusterState(limits, lambda *event: self.events.append(event[:2]))
        self.members, self.entries = self.state.members, self.state.entries
        #: What each worker has, by index; and those that cannot read the files.
        self.has, self.blind, self.specs = {}, set(), {}

    def join(self, name, host=None):
        if name not in self.members or not self.members[name].address:
            self.state.joined(name, host or f"h{ord(name[0]) % 2}", name, self.now)
            self.has.setdefault(name, {})
        self._report(name, None)

    def crash(self, name):
        self.state.left(self.members[name], self.now, announce=True)
        self.has[name] = {index: Holding(had.held) for index, had in self.has[name].items()}

    def freeze(self, name):
        self.state.checked(self.members[name], Fault(Kind.SILENT, name), False, self.now)

    def wait(self, seconds):
        self.now += seconds
        self.state.tick(self.now, self.limits, self.cache_size)

    def up(self):
        return [name for name, member in self.members.items() if member.up]

    def define(self, spec, origin=(), first=None):
        """One copy of each shard is stored on `first`; or as planned, if there is no `origin`."""
        entry, self.specs[spec.id] = self.state.reserve(spec.id, True), spec
        self.state.count_on(entry)
        self.state.make_room(entry, spec, self.now)
        self.state.define(entry, spec, origin, self.now)
        for name in self.up() if first or not origin else ():
            held = range(spec.n_shards) if name == first else () if first else entry.serves[name]
            self.has[name][spec.id] = Holding(frozenset(held))
            self._report(name, {spec.id})
        return entry

    def fit(self, spec, **options):
        entry = self.define(spec, **options)
        self.settle()
        self.state.finish(entry, self.now)
        return entry

    def search(self, seconds_lost, index="index", ahead=0.0):
        self.wait(1)
        self.sync(self.up()[0], demand={index: Demand(seconds_lost, ahead)})

    def settle(self):
        for _ in range(200):
            waiting = [name for name in self.up() if self.members[name].unsettled]
            if not sum(map(self.sync, waiting)):
                return
        raise AssertionError("the orders do not end")

    def used(self, name):
        had = self.has[name].items()
        return sum(len(each.serving) * self.specs[index].loaded_bytes(False) for index, each in had)

    def copies(self, index="index"):
        """Of each shard, on the workers that the catalog knows."""
        known = (self.has[name].get(index, Holding()) for name in self.members)
        return Counter(shard for holding in known for shard in holding.held)

    def sync(self, name, **news):
        """One exchange with the catalog. Returns whether the worker did anything."""
        changed = self._obey(name, self.state.send(self.members[name], 0), failures := {})
        self._report(name, changed, failures=failures, **news)
        return bool(changed or failures)

    def _report(self, name, changed, **news):
        """Of the indexes that have `changed`, or of all."""
        member, has = self.members[name], self.has[name]
        holdings = dict(has) if changed is None else {index: has.get(index) for index in changed}
        room = {"gpu": Room(name, self.capacity - self.used(name), self.capacity)}
        report = Report(self.now, holdings, changed is not None, room=room, **news)
        self.state.reported(member, report, self.now, self.now)
        self.state.checked(member, None, False, self.now)

    def _obey(self, name, orders, failures):
        has, before = self.has[name], dict(self.has[name])

        def change(index, held=(), serving=(), dropped=(), unloaded=()):
            old = has.get(index, Holding())
            held = old.held.union(held).difference(dropped)
            serving = old.serving.union(serving).difference(unloaded) & held
            has[index] = replace(old, held=held, serving=serving, device=GPU if serving else None)

        for (index, shard), sources in orders.fetch.items():
            assert sources
            assert all(shard in self.has[source][index].held for source in sources)
            change(index, held=[shard])
        for (index, shard), excerpt in orders.restore.items():
            assert excerpt == shard
            assert not self.entries[index].in_reach(shard, self.members)
            if name in self.blind:
                failures[index] = Fault(Kind.REFUSED, name, RESTORE)
            else:
                change(index, held=[shard])
        for index, shard in orders.serve:
            change(index, serving=[shard])
        for index, shard in orders.rest | orders.unload:
            change(index, unloaded=[shard])
        for index, shard in orders.drop:
            assert self.copies(index)[shard] > 1, "a last copy was dropped"
            change(index, dropped=[shard])
        for index in orders.forget:
            del has[index]
        return {index for index in {*has, *before} if has.get(index) is not before.get(index)}
