"""Random writes, searches, merges and reopenings, against a dictionary and the oracle."""

import itertools
import pickle

import dask.array as da
import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import mgknn
from tests.live.model import Model
from tests.oracle import METRICS, PLAIN_METRICS, P

WIDTH = 10
KEYS = st.lists(st.integers(0, 24), min_size=1, max_size=12, unique=True)
SEEDS = st.integers(0, 999)
BRANDS = ["a", "b", "é"]


def attributes_of(rng, n_rows):
    """Each write has some of the columns, and some nulls."""
    makers = {
        "price": lambda: int(rng.integers(5)),
        "brand": lambda: BRANDS[rng.integers(3)],
        "tags": lambda: rng.integers(4, size=rng.integers(3)).tolist(),
    }
    names = [name for name in makers if rng.random() < 0.7]
    rows = [{n: makers[n]() if rng.random() < 0.8 else None for n in names} for _ in range(n_rows)]
    return rows if names else None


class Machine(RuleBasedStateMachine):
    place = folders = index = None

    @initialize(
        metric=st.sampled_from([*METRICS, *PLAIN_METRICS[:-1]]),
        naming=st.sampled_from(["integers", "text", None]),
        start=st.sampled_from(["built", "created", "folder"]),
        seed=SEEDS,
    )
    def begin(self, metric, naming, start, seed):
        self.model, self.naming, self.columns, self.lazy = Model(metric), naming, set(), []
        self.folder, options = next(self.folders) if start == "folder" else None, self.place.options
        if start == "built":
            X, ids, attributes = self.batch(range(9), seed)
            self.index = mgknn.Index.build(
                X, metric, p=P, ids=ids, attributes=attributes, **options
            )
        else:
            self.index = mgknn.Index.create(WIDTH, metric, p=P, path=self.folder, **options)

    def ids(self, keys):
        return [f"é{key}" if self.naming == "text" else key for key in keys]

    def batch(self, keys, seed):
        """It goes into the model. So few values make ties and identical rows."""
        rng = np.random.default_rng(seed)
        X = rng.integers(-1, 2, (len(keys), 2)).repeat(WIDTH // 2, axis=1).astype(np.float32)
        X[:, 0] += rng.random(len(keys)) * (seed % 2)
        ids, attributes = self.naming and self.ids(keys), attributes_of(rng, len(keys))
        self.columns |= {*attributes[0]} if attributes else set()
        self.positions = self.model.upsert(X, ids, attributes)
        return X, ids, attributes

    def where(self, seed):
        rng = np.random.default_rng(seed)
        if seed % 5 == 0:
            return None
        if seed % 5 == 1:
            return rng.random(self.model.n_positions) < 0.6
        tests = [
            ("price", "<", 3),
            ("price", "!=", 1),
            ("price", "==", None),
            ("brand", "in", BRANDS[1:]),
            ("brand", "not in", BRANDS[:1]),
            ("brand", "!=", None),
            ("tags", "==", 2),
            ("tags", "!=", 0),
            ("position", ">=", self.model.n_positions // 2),
            ("id", "in", self.ids(rng.integers(25, size=12).tolist())),
        ]
        known = {*self.columns, "position", *["id"] * bool(self.model.n_positions)}
        tests = [test for test in tests if test[0] in known]
        some = [[tests[i] for i in rng.integers(len(tests), size=n)] for n in (1, 2)]
        return some if seed % 5 == 2 else some[seed % 2]

    def queries(self, seed):
        return np.random.default_rng(seed).normal(size=(3, WIDTH))

    def reach(self):
        return {"inner_product": 0.5, "cosine": 0.9, "hamming": 0.6}.get(self.model.metric, 3.3)

    @rule(keys=KEYS, seed=SEEDS)
    def upsert(self, keys, seed):
        version, (X, ids, attributes) = self.index.version, self.batch(keys, seed)
        X = da.from_array(X, (5, WIDTH)) if seed % 7 == 6 else X
        assert self.index.upsert(X, ids, attributes).tolist() == self.positions
        assert self.index.version == version + 1

    @rule(keys=KEYS)
    def delete_by_id(self, keys):
        assert self.index.delete(self.ids(keys)) == self.model.delete(self.ids(keys))

    @rule(seed=SEEDS)
    def delete_by_filter(self, seed):
        if (where := self.where(seed)) is not None:
            assert self.index.delete(where=where) == self.model.delete(self.model.passing(where))

    @rule(seed=SEEDS, k=st.integers(1, 9))
    def search(self, seed, k):
        Q, where = self.queries(seed), self.where(seed)
        self.model.check_nearest(Q, k, self.index.search(Q, k, where=where, return_ids=True), where)
        found = self.index.radius_search(Q, self.reach(), where=where, return_ids=True)
        self.model.check_within(Q, self.reach(), found, where)
        assert self.index.count(where) == len(self.model.passing(where))

    @precondition(lambda self: self.model.n_positions)
    @rule(seed=SEEDS)
    def search_itself(self, seed):
        model, options = self.model, {"where": (where := self.where(seed)), "return_ids": True}
        if seed % 2:
            model.check_itself(model.check_nearest, 3, self.index.search(None, 3, **options), where)
        else:
            found = self.index.radius_search(None, self.reach(), **options)
            model.check_itself(model.check_within, self.reach(), found, where)

    @rule(seed=SEEDS)
    def search_lazily(self, seed):
        Q, where = self.queries(seed), self.where(seed)
        found = self.index.search(da.from_array(Q, (2, WIDTH)), 4, where=where, return_ids=True)
        self.lazy.append((self.model.copy(), Q, found, where))

    def check_lazy_results(self):
        """Each is of the version that it was made from."""
        while self.lazy:
            model, Q, found, where = self.lazy.pop()
            model.check_nearest(Q, 4, self.place.get(*found), where)

    @rule()
    def compact(self):
        version = self.index.version
        self.index.compact()
        assert (self.index.version, self.index.status()["deleted"]) == (version, 0)
        self.model.check_rows(self.index)

    @rule(seed=SEEDS, how=st.sampled_from(["save", "pickle", "folder"]))
    def read_a_copy(self, seed, how):
        if how == "pickle":
            copy = pickle.loads(pickle.dumps(self.index))
        else:
            folder = (how == "folder" and self.folder) or next(self.folders)
            self.index.save(folder)
            copy = mgknn.load(folder, **self.place.options)
        with copy:
            Q, where = self.queries(seed), self.where(seed)
            self.model.check_nearest(Q, 4, copy.search(Q, 4, where=where, return_ids=True), where)
            self.model.check_rows(copy)
            assert copy.version == self.index.version

    @rule()
    def reopen(self):
        self.check_lazy_results()
        self.folder, version = self.folder or next(self.folders), self.index.version
        self.index.save(self.folder)
        self.index.close()
        self.index = mgknn.load(self.folder, writable=True, **self.place.options)
        assert self.index.version == version

    def teardown(self):
        if self.index is not None:
            with self.index:
                self.check_lazy_results()
                self.model.check_rows(self.index)


@pytest.mark.usefixtures("small_segments")
def test_it_agrees_with_a_dictionary(where_it_runs, tmp_path):
    folders = (tmp_path / str(number) for number in itertools.count())
    machine = type("Machine", (Machine,), {"place": where_it_runs, "folders": folders})
    examples = 6 if where_it_runs.client else 12 if where_it_runs.device == "gpu" else 30
    steps = {"max_examples": examples, "stateful_step_count": 25, "phases": [Phase.generate]}
    run_state_machine_as_test(machine, settings=settings(**steps))
