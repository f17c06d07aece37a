"""Elements that lie past 2^31 and 2^32. `test_casts.py` shows that these cases need every 64-bit cast."""

import pytest
import torch

from quickdit.kernels.gemm import Epilogue
from quickdit.kernels.operations import fused
from quickdit.tests.support.devices import DEVICE, TUNINGS, can_run, every_tuning, needs_gpu
from quickdit.tests.support.huge import holds
from quickdit.tests.support.offset_cases import CASES

pytestmark = pytest.mark.skipif(
    DEVICE.type == "cuda" and torch.cuda.get_device_properties(DEVICE).total_memory < 36e9,
    reason="on a GPU the pages are real",
)


def check(name, tuning):
    if DEVICE.type == "cuda" and not CASES[name].fits_a_gpu:
        pytest.skip("needs pages that cost nothing until they are touched")
    assert holds(lambda: CASES[name].check(fused(tuning))), "wrong values, or a bad address"


@every_tuning
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.generation])
def test_no_offset_wraps(name, tuning):
    check(name, tuning)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=can_run(case.generation)) for name, case in CASES.items() if case.generation]
)
def test_no_offset_wraps_in_a_kernel_of_some_generations(name):
    check(name, TUNINGS[CASES[name].generation])


@needs_gpu
@every_tuning
def test_the_last_of_more_than_2_to_the_32_codes_is_right(tuning):
    ops, x = fused(tuning), torch.empty(2**20 + 3, 4096, dtype=torch.bfloat16, device=DEVICE).normal_()
    weight, results = ops.rotate_quantize(x[:128], None, 0.0), []
    for rows in (x, x[-300:]):
        ops.int8_gemm(
            *ops.rotate_quantize(rows, None, 0.0), *weight, out := x.new_empty(len(rows), 128), Epilogue.STORE
        )
        results.append(out[-300:])
    assert torch.equal(*results)
