"""Writers that follow known scripts, and a check that an answer is right for some of their steps.

    python -m tests.live.traffic ADDRESS NAME STEP

writes from that step on, and prints each step that has returned.
"""

import functools
import itertools
import sys
import threading

import numpy as np
from distributed import WorkerPlugin

import mgknn
from mgknn.cluster.worker import executor
from mgknn.cluster.writer.host import WorkerHost
from tests.live.model import shrink_segments
from tests.oracle import search

WIDTH, KEYS = 12, 16
#: Rows that no script touches. Their ids are negative.
BASE = np.random.default_rng(0).normal(size=(300, WIDTH)).astype(np.float32)
QUERIES = np.random.default_rng(1).normal(size=(2, WIDTH))
#: Where a write or a merge can be struck. A switch is the commit of a merge.
PHASES = ["commit", "select", "before commit", "after commit", "tidy"]
PHASES += ["compact", "store", "before switch", "after switch"]


def build(**options):
    columns = {"ids": -1 - np.arange(len(BASE)), "attributes": {"step": [0] * len(BASE)}}
    return mgknn.Index.build(BASE, **columns, **options)


def _script(writer, step):
    """Some of the writer's own ids, and their new rows; or None to delete them."""
    rng = np.random.default_rng([writer, step])
    ids = (writer * KEYS + rng.choice(KEYS, rng.integers(1, 7), replace=False)).tolist()
    return ids, rng.normal(size=(len(ids), WIDTH)).astype(np.float32) if step % 3 else None


def write(index, writer, step):
    """Returns how many rows it added."""
    ids, rows = _script(writer, step)
    if rows is None:
        by_filter = [("id", "in", ids), ("step", "<", step)]
        index.delete(ids) if step % 2 else index.delete(where=by_filter)
        return 0
    return len(index.upsert(rows, ids, {"step": [step] * len(ids)}))


@functools.lru_cache(maxsize=4096)
def rows_after(writer, step):
    """By id. Each depends only on the last step that named it."""
    rows, unknown = {}, {writer * KEYS + key for key in range(KEYS)}
    while step and unknown:
        ids, new = _script(writer, step)
        rows |= {i: row for i, row in zip(ids, () if new is None else new) if i in unknown}  # noqa: B905
        unknown, step = unknown - {*ids}, step - 1
    return rows


def ask(index, Q=QUERIES):
    """Every row that a script has written, and the nearest of all. Each is of one version."""
    written = {"where": [("step", ">", 0)], "return_ids": True}
    return index.search(Q, 4 * KEYS, **written), index.search(Q, 6, return_ids=True)


def _is_answer(found, rows):
    distances, _, ids = found
    there = ~np.ma.getmaskarray(ids)
    if not rows:
        return not there.any()
    keys, order = search([*rows.values()], QUERIES, ids.shape[1])
    same = np.array([*rows])[order].ravel().tolist() == ids[there].tolist()
    return same and np.allclose(distances[there], keys.ravel(), rtol=1e-12)


def check(answers, least, most):
    """Each writer had finished its `least` step before the call, and begun its `most` after it."""
    spans = [range(first, last + 1) for first, last in zip(least, most, strict=True)]
    (distances, _, ids), nearest = answers
    assert (np.ma.filled(ids, 0) // KEYS < len(spans)).all()
    for writer, steps in enumerate(spans):
        own = distances, None, np.ma.masked_where(np.ma.filled(ids, -1) // KEYS != writer, ids)
        assert any(_is_answer(own, rows_after(writer, step)) for step in steps), (writer, steps)
    base = dict(zip(-1 - np.arange(len(BASE)), BASE, strict=True))
    assert any(
        _is_answer(
            nearest, functools.reduce(dict.__or__, map(rows_after, itertools.count(), at), base)
        )
        for at in itertools.product(*spans)
    ), spans


class Traffic:
    """Threads that write, compact and check answers, each through a handle of its own."""

    def __init__(self, writers, readers, compacting=None, pause=0.01):
        self.done, self.begun = [0] * len(writers), [0] * len(writers)
        self.added, self.failures = [0] * len(writers), []
        self._stopping, self._index = threading.Event(), readers[0]
        jobs = [(functools.partial(self._write, *each), pause) for each in enumerate(writers)]
        jobs += [(functools.partial(self._read, index), pause) for index in readers]
        jobs += [(compacting.compact, 50 * pause)] if compacting else []
        self.rounds = [0] * len(jobs)
        self._threads = [
            threading.Thread(target=self._repeat, args=(n, *job), daemon=True)
            for n, job in enumerate(jobs)
        ]

    def _write(self, writer, index):
        self.begun[writer] = self.done[writer] + 1
        self.added[writer] += write(index, writer, self.begun[writer])
        self.done[writer] += 1

    def _read(self, index):
        least, answers = [*self.done], ask(index)
        check(answers, least, [*self.begun])

    def _repeat(self, number, job, pause):
        while not self._stopping.wait(pause):
            try:
                job()
            except Exception as error:
                self.failures.append(error)
            self.rounds[number] += 1

    def has_gone_on_since(self, rounds):
        return all(now > then + 1 for now, then in zip(self.rounds, rounds, strict=True))

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, kind, *_):
        self._stopping.set()
        for thread in self._threads:
            thread.join(120)
        if self.failures:
            raise self.failures[0]
        if kind is None:
            check(ask(self._index), self.done, self.done)
            # A write that was applied twice would have taken positions twice.
            (position,) = self._index.upsert(BASE[:1], [-1], {"step": [0]})
            assert position == len(BASE) + sum(self.added)


class MorePhases(WorkerPlugin):
    """Lets a trap go off on either side of the moment at which a version becomes durable. The
    index's first rows are then a large segment, so that a compaction stores shards."""

    name = "more-phases"

    def setup(self, worker):
        self._size, self._commit = shrink_segments(2**13), (commit := WorkerHost.commit)

        def announced(host, state, monitor):
            serials = [serial for serial, *_ in state.version.receipts.values()]
            kind = "commit" if state.version.serial in serials else "switch"
            for hook in list(executor.hooks):
                hook(f"before {kind}")
            stamp = commit(host, state, monitor)
            for hook in list(executor.hooks):
                hook(f"after {kind}")
            return stamp

        WorkerHost.commit = announced

    def teardown(self, worker):
        shrink_segments(self._size)
        WorkerHost.commit = self._commit


if __name__ == "__main__":
    attached = mgknn.attach(sys.argv[2], client=sys.argv[1])
    for number in itertools.count(int(sys.argv[3])):
        write(attached, 0, number)
        print(number, flush=True)
        if not number % 8:
            attached.compact()
