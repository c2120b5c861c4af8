import pytest

from tests.faults import exits


@pytest.mark.comms
@pytest.mark.parametrize("seed", range(3))
def test_a_script_ends_cleanly(seed, device, tmp_path):
    assert exits.run(seed, device, tmp_path) is None
