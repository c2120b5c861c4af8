"""What ``doctor`` and the deployment files make of an installation."""

import os
import subprocess
import sys

import yaml

from mgknn.cli.examination import compare
from mgknn.cluster.protocol.dask_internals.support import TESTED
from tests.faults.deployment import ROOT, environment


def test_doctor_passes_a_plain_client_of_workers_with_the_pinned_dask():
    pinned, plain = ({"dask": each, "distributed": each, "numpy": "2.1.0"} for each in TESTED)
    found = compare(pinned, plain)
    assert (found.label, f"=={TESTED[0]}" in found.advice) == ("warn", True)
    assert compare({**pinned, "numpy": "3.0.0"}, plain).label == "FAIL"


def test_a_kubernetes_worker_without_its_gpu_does_not_start(tmp_path):
    cluster, *_ = yaml.safe_load_all((ROOT / "deploy" / "kubernetes.yaml").read_text())
    (pod,) = cluster["spec"]["worker"]["spec"]["containers"]
    variables = {each["name"]: each["value"] for each in pod["env"]}
    assert "/usr/local/nvidia/lib64" in variables.pop("LD_LIBRARY_PATH").split(os.pathsep)
    variables.update(DASK_SCHEDULER_ADDRESS="", CUDA_VISIBLE_DEVICES="", PYTHON=sys.executable)
    (tmp_path / "worker.yaml").write_text("{}")
    script = ["bash", ROOT / "deploy" / "cluster.sh", "workers", "tls://127.0.0.1:1"]
    done = subprocess.run(
        [*script, "--tls", tmp_path, "--host", "127.0.0.1"],
        env={**environment(tmp_path), **variables},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (done.returncode, "require-gpu is on" in done.stderr) == (2, True), done.stderr
