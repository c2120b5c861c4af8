"""A worker on another host is cut off, and returns. Run inside a fresh network namespace, with
the name of a second one; nothing here can reach beyond the two."""

import subprocess
import sys
from functools import partial

from distributed import Client

from tests.faults.deployment import Deployment
from tests.faults.injection import Trap
from tests.faults.problem import Problem, actions, wait_until_whole
from tests.support import wait_until

NEAR, FAR = "192.0.2.1", "192.0.2.2"


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


def main(far, folder):
    ip("link set lo up", f"link add near type veth peer name far netns {far}")
    ip(f"address add {NEAR}/24 dev near", "link set near up")
    ip(
        f"-n {far} address add {FAR}/24 dev far",
        f"-n {far} link set far up",
        f"-n {far} link set lo up",
    )
    problem = Problem("cpu")
    with Deployment(folder, NEAR) as deployment:
        deployment.start_scheduler()
        deployment.start_worker()
        deployment.start_worker()
        deployment.start_worker(FAR, prefix=["ip", "netns", "exec", far])
        with Client(deployment.address) as client:
            client.wait_for_workers(3, timeout=120)
            (remote,) = (address for address in client.nthreads() if FAR in address)
            # A fit goes on without a worker that takes a stall timeout to import mgknn.
            wait_until_whole(problem.fit(client), 3)
            problem.close()
            model = problem.fit(client)
            assert all(remote in shard["copies"] for shard in model.index_.status()["shards"])

            # It is cut off after taking a search on, so its reply is written but cannot leave.
            trap = Trap(client, folder, "search", partial(ip, "link set far down"), [remote])
            problem.check(model)
            assert trap.sprung
            wait_until(lambda: "repair" in actions(model))
            problem.check(model)

            ip(f"-n {far} link set far up")
            wait_until_whole(model, 3)
            for _ in range(6):
                problem.check(model)
            assert "kill" not in actions(model)


if __name__ == "__main__":
    main(*sys.argv[1:])
