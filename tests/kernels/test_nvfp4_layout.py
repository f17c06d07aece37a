"""Triton emits NVFP4's instruction too, so it is an independent witness of which lane holds what."""

import json
import re
import subprocess
import sys

import pytest
import torch

from quickdit.kernels.common import cuda_launcher, nvrtc
from quickdit.tests.support.devices import DEVICE
from quickdit.tests.support.emulated_nvfp4 import EMULATED

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture(scope="module")
def tritons(elsewhere):
    command = [sys.executable, "-m", "quickdit.tests.support.emulated_nvfp4.in_triton"]
    return json.loads(subprocess.check_output(command, **elsewhere))


def test_our_instruction_is_tritons_with_its_operands_in_the_same_order(tritons):
    def shape_of(text):
        return re.sub(r"%\w+", "%", re.sub(r'[\s"]', "", re.search(r"mma\.sync[^;]*", text)[0]))

    ours = (nvrtc.KERNELS / "common" / EMULATED.name).read_text().replace("%12", "0")  # Triton names only lane 0
    assert shape_of(ours) == shape_of(tritons["nvfp4"]["ptx"])


def test_the_codes_bytes_lie_as_int8s_do(tritons):
    """Our loop loads both alike, and every GPU proves it with INT8."""

    def layouts(kind):
        text = tritons[kind]["layouts"]
        return {*re.findall(r"\d+x\d+xi8, #ttg.dot_op<[^>]*>", text), re.search("#mma = .*", text)[0]}

    assert layouts("nvfp4") == layouts("int8") and len(layouts("int8")) == 3


def scale_words(layouts, scales):
    """Bytes [32 lanes, 4]. In a linear layout, each bit of a lane's or a byte's number adds a [row, block]."""
    name = re.search(rf"dot_scaled.*tensor<{len(scales)}x4xf8E4M3FN, (#\w+)>", layouts)[1]
    bases = map(json.loads, re.search(rf"{name} = .*register = (.*), lane = (.*), warp", layouts).groups())
    of_byte, of_lane = (
        (torch.arange(2 ** len(x))[:, None] >> torch.arange(len(x)) & 1) @ torch.tensor(x) for x in bases
    )
    return scales[(of_lane[:, None] + of_byte).unbind(2)]


def test_the_emulation_gives_the_product_of_scales_that_lie_as_triton_has_them(tritons):
    codes = [torch.randint(16, (rows, 64), dtype=torch.uint8) for rows in (16, 8)]
    scales = [torch.randint(0x28, 0x48, (rows, 4), dtype=torch.uint8) for rows in (16, 8)]
    a, b = (
        E2M1[x.long()] * y.view(torch.float8_e4m3fn).float().repeat_interleave(16, 1)
        for x, y in zip(codes, scales, strict=True)
    )
    # [8 rows, quad, half, lane in quad, byte] -> each lane's words, as `instructions.cuh` says.
    words = [(x[:, ::2] | x[:, 1::2] << 4).view(-1, 8, 2, 4, 4).permute(1, 3, 2, 0, 4).reshape(32, -1) for x in codes]
    lanes = torch.cat([*words, *(scale_words(tritons["nvfp4"]["layouts"], x) for x in scales)], 1).to(DEVICE)
    kernel = cuda_launcher.kernel(EMULATED.with_name("one_product.cu"), "one_product_kernel", 32, 0)
    kernel.launch(DEVICE, 1, lanes, sums := torch.zeros(8, 4, 2, 2, device=DEVICE))
    torch.testing.assert_close(sums.permute(2, 0, 1, 3).reshape(16, 8).cpu(), a @ b.T)
