"""Our Blackwell kernels use no tcgen05 form that calibration has not executed."""

import re

import pytest

from cute_lowbit import simulate
from tests.sim import calibration
from tests.support.subjects import FORMATS_AND_DTYPES, layer_and_input

pytestmark = pytest.mark.calibration


@pytest.mark.parametrize("shape", [(3, 64, 1024), (150, 64, 128)], ids=["split", "persistent"])
@pytest.mark.parametrize("name", FORMATS_AND_DTYPES, ids=str)
def test_every_form_is_calibrated(name, shape):
    calibrated = calibration.calibrated_forms()
    layer, x = layer_and_input(name, "tcgen05", *shape)
    with calibration.recording_mma_forms() as described, simulate("sm_100a") as run:
        layer(x)
    written = {opcode for launch in run.launches for opcode in re.findall(r"\btcgen05\.[\w.:]+", launch.ptx)}
    executed = calibration.tcgen05_opcodes(run)
    assert described and executed and written >= executed
    assert (described | written) - calibrated == set()
