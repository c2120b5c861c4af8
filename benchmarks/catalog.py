"""Time the scheduler's decisions as pure functions, on 64 workers and 3,200 shards.

python -m benchmarks.catalog
"""

import pickle
import statistics
import time

from tests.cluster.simulation import Simulation, spec

WORKERS, SHARDS = 64, 3200


class Timed:
    """Adds up the time that the catalog takes, and not that of the simulated workers."""

    def __init__(self, state):
        self._state, self.ms = state, 0.0

    def __getattr__(self, name):
        def call(*arguments, **keywords):
            began = time.perf_counter()
            result = getattr(self._state, name)(*arguments, **keywords)
            self.ms += (time.perf_counter() - began) * 1e3
            return result

        return call


def cluster(n_workers):
    world = Simulation()
    world.state = Timed(world.state)
    for number in range(n_workers):
        world.join(f"tcp://10.0.0.{number // 8}:{40000 + number}", f"host{number // 8}")
    return world


def report(world, what, function, runs=1):
    times = []
    for _ in range(runs):
        world.state.ms = 0.0
        result = function()
        times.append(world.state.ms)
    print(f"| {what} | {statistics.median(times):.2f} |", flush=True)
    return result


def main():
    world = cluster(WORKERS)
    print("| The catalog's work for | ms |\n|---|--:|")
    entry = report(world, "A fit", lambda: world.fit(spec(SHARDS, n_rows=2**30)))
    route = report(world, "Its route, after a change", lambda: world.state.route(entry, world.now))

    def idle():
        world.wait(0.5)
        for name in world.up():
            world.sync(name)

    idle()
    world.wait(60)
    report(world, "Half a second of idling, with a report from each worker", idle, 20)
    report(world, "The same route again", lambda: world.state.route(entry, world.now), 20)
    report(world, "A worker that crashes", lambda: world.crash(world.up()[0]))
    for others in 1, 100:
        world, names = cluster(WORKERS), map(str, range(1000))

        def fit(world=world, names=names):
            world.fit(spec(2 * WORKERS, n_rows=10**5, name=next(names)))

        for _ in range(others):
            fit()
        report(world, f"A small fit beside {others} live indexes", fit, 9)
    print(f"\nThe route takes {len(pickle.dumps(route)) / 1024:.0f} KiB.")


if __name__ == "__main__":
    main()
