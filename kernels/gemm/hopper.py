"""Launches `hopper.cu`, whose sizes these are."""

from ctypes import c_int
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from .. import nvrtc
from ..gpu import multiprocessors
from . import Epilogue, checked_sizes, in_pairs
from .tensor_map import BOX_ROW_BYTES, tensor_map

SOURCE = Path(__file__).with_suffix(".cu")
ROWS, COLUMNS, DEPTH, STAGES, CLUSTER = 128, 256, 128, 4, 2
WARP_ROWS, THREADS = 16, 384
SHARED_BYTES = STAGES * ((ROWS + COLUMNS) * DEPTH + 16) + 2 * ROWS * BOX_ROW_BYTES  # stages with barriers; boxes


@cache
def _kernel(device: torch.device, dtype: torch.dtype, epilogue: Epilogue) -> nvrtc.Kernel:
    definitions = {"OUT": str(dtype).removeprefix("torch."), "EPILOGUE": epilogue.name}
    return nvrtc.Kernel(SOURCE, "hopper_gemm_kernel", definitions, SHARED_BYTES, device)


def int8_gemm(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    out: Tensor,
    epilogue: Epilogue,
    vector: Tensor | None = None,
) -> None:
    (m, n, k), vector = checked_sizes(a, b, out, epilogue, DEPTH), in_pairs(vector, out, epilogue)
    if n % 2:
        raise ValueError(f"b needs an even number of rows, not {n}")
    if any(x.dtype != torch.float32 or x.device != a.device or not x.is_contiguous() for x in (a_scale, b_scale)):
        raise ValueError(f"the scales must be dense float32 on {a.device}")
    kernel = _kernel(a.device, out.dtype, epilogue)  # first, since it explains a missing cuda-bindings
    maps = tensor_map(a, ROWS), tensor_map(b, COLUMNS // CLUSTER), tensor_map(out, WARP_ROWS)
    arguments = [*maps, *map(nvrtc.pointer, (a_scale, b_scale, vector)), *map(c_int, (m, n, k))]
    clusters = min(-(-m // (CLUSTER * ROWS)) * -(-n // COLUMNS), multiprocessors(a.device) // CLUSTER)
    kernel.launch(CLUSTER * clusters, THREADS, arguments)
