"""A query, or a shard, that crashes whichever worker takes it on."""

import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import dask.config
import numpy as np
import pytest
from distributed import WorkerPlugin

import mgknn
from mgknn.cluster.protocol.faults import CRASH_BUDGET
from mgknn.cluster.protocol.messages import RESTORE
from tests.faults import injection
from tests.faults.injection import POISON, PoisonedQuery
from tests.faults.problem import actions, wait_until_whole
from tests.support import plain_cluster, wait_until


class Unloadable(WorkerPlugin):
    def __init__(self, phase="load"):
        self.phase = phase

    def setup(self, worker):
        injection.always(self.phase, injection.segfault)


@pytest.mark.comms
def test_a_poison_query_spends_its_budget_and_harms_no_other(problem, tmp_path):
    with plain_cluster(3) as client, ThreadPoolExecutor(2) as pool:
        client.register_plugin(PoisonedQuery(tmp_path / "deaths"))
        model, over = problem.fit(client), threading.Event()

        def keep_asking():
            while not over.wait(0.05):
                problem.check(model)

        others = [pool.submit(keep_asking) for _ in range(2)]
        try:
            with pytest.raises(
                mgknn.WorkerCrashError, match=r"All 3 attempts.*worker \w+://.*search"
            ):
                model.predict(np.full((1, 24), POISON))
        finally:
            over.set()
        for other in others:
            other.result()
        # The first attempt reaches every worker; each later one, a single worker.
        assert CRASH_BUDGET <= len((tmp_path / "deaths").read_text()) <= 3 + CRASH_BUDGET - 1
        wait_until_whole(model, 3)
        problem.check(model)


def test_a_fit_that_crashes_every_replacement_ends(problem):
    with plain_cluster(1) as client:
        client.register_plugin(Unloadable())
        with pytest.raises(mgknn.WorkerCrashError):
            problem.fit(client)


def test_so_does_a_load_from_files(problem, tmp_path):
    problem.fit(None).save(tmp_path)
    with plain_cluster(1) as client:
        client.register_plugin(Unloadable(RESTORE))
        with pytest.raises(mgknn.WorkerCrashError):
            mgknn.load(tmp_path, client=client, device=problem.device)


def test_slow_restarts_do_not_renew_a_shards_crash_budget(problem):
    """Each takes longer than the stall timeout, after which the catalog forgets a worker."""
    with dask.config.set({"mgknn.stall-timeout": "1s"}), plain_cluster(1) as client:
        model, (nanny,) = problem.fit(client), injection.nannies(client)

        async def instantiate(start=nanny.instantiate):
            await asyncio.sleep(1.2)
            return await start()

        nanny.instantiate = instantiate
        client.register_plugin(Unloadable())
        os.kill(nanny.pid, signal.SIGKILL)
        wait_until(lambda: "bar" in actions(model))
        assert actions(model).count("lost") == 1 + CRASH_BUDGET
        injection.wait_for_replacements(client)
