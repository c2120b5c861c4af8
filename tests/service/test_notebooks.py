"""Each notebook runs from top to bottom, with no warning, and draws its plot."""

import os
import sys
from pathlib import Path

import pytest

from tests.faults.deployment import QUIET_VARIABLES, ROOT, environment

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
traitlets = pytest.importorskip("traitlets.config")


@pytest.mark.parametrize("name", ["1-quick-start", "2-service", "3-segfault", "4-catalogue"])
def test_it_runs(name, tmp_path):
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    # For the kernel's interpreter, and the mgknn command.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = {**environment(tmp_path), **QUIET_VARIABLES, "PATH": path, "IPYTHONDIR": str(tmp_path)}
    # A kernel's TCP ports are chosen seconds before they are bound, and others could take them.
    config = traitlets.Config(KernelManager={"transport": "ipc", "ip": str(tmp_path / "kernel")})
    nbclient.NotebookClient(notebook, timeout=120, config=config).execute(cwd=tmp_path, env=env)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert any("Shards served" in output.get("data", {}).get("text/html", "") for output in outputs)
    for text in (output.get("text", "") for output in outputs):
        assert not any(word in text for word in ("Traceback", "Error", "Warning")), text
