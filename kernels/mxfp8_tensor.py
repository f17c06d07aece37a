"""MXFP8 for other programs. The class has the fields and methods of Megatron's, and holds the same bytes."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .common.uncompiled import uncompiled
from .fp8.exponents import BLOCK, swizzle, swizzled_shape, unswizzle
from .fp8.twin import FP8
from .gemm import Epilogue
from .gemm import twin as gemm_twin
from .gpu import running_on
from .operations import DTYPES, FUSED, Operations, fused, launch_problem, operations_for
from .selfcheck import Check, require

BACKENDS = ("triton", "flashinfer")
WHOLE_TILES = 256  # b's rows and the depth are padded to it, so that all sizes run one checked GEMM


def ensure_mxfp8_scale_dtype(scale: Tensor) -> Tensor:
    """The same bytes as E8M0, without a copy."""
    if scale.dtype not in (torch.uint8, torch.float8_e8m0fnu):
        raise TypeError(f"MXFP8 scales must have the dtype float8_e8m0fnu or uint8, not {scale.dtype}")
    return scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale


def validate_mxfp8_tensor(
    tensor: "MXFP8Tensor", *, expected_backend: str | None = None, tensor_name: str = "MXFP8 tensor"
) -> None:
    """Raises TypeError for a wrong dtype, and ValueError for a wrong shape, device, backend or scale size."""
    data, scale = getattr(tensor, "data", None), getattr(tensor, "scale", None)
    if not isinstance(data, Tensor) or not isinstance(scale, Tensor):
        raise TypeError(f"{tensor_name} must be an MXFP8Tensor, not {type(tensor).__name__}")
    if data.ndim != 2:
        raise ValueError(f"{tensor_name}'s data must be 2D, [M, K], but has shape {list(data.shape)}")
    if data.dtype != FP8:
        raise TypeError(f"{tensor_name}'s data must have the dtype {FP8}, not {data.dtype}")
    if tensor.backend not in (allowed := BACKENDS if expected_backend is None else (expected_backend,)):
        raise ValueError(f"{tensor_name}'s backend must be {' or '.join(allowed)}, not {tensor.backend!r}")
    if scale.dtype != (wanted := torch.uint8 if tensor.backend == "flashinfer" else torch.float8_e8m0fnu):
        raise TypeError(f"{tensor_name}'s scale must have the dtype {wanted} for {tensor.backend}, not {scale.dtype}")
    if scale.device != data.device:
        raise ValueError(f"{tensor_name}'s scale is on the device {scale.device}, and its data on {data.device}")
    if scale.shape != (size := math.prod(swizzled_shape(*data.shape)),):
        raise ValueError(
            f"{tensor_name}'s scale must be flat and swizzled, of size {size} for data of shape {list(data.shape)}, "
            f"but has shape {list(scale.shape)}"
        )


def _check_source(x: Tensor) -> None:
    if not isinstance(x, Tensor) or x.dtype not in DTYPES:
        raise TypeError(f"x must be a tensor of dtype bf16, fp16 or fp32, not {getattr(x, 'dtype', type(x).__name__)}")
    if x.ndim != 2:
        raise ValueError(f"x must be 2D, [M, K], but has shape {list(x.shape)}")


def _operations(device: torch.device) -> Operations:
    ops = operations_for(device)
    if problem := launch_problem(device) or ops.missing_triton():
        warnings.warn(f"QuickDiT's MXFP8 runs on slow PyTorch operations: {problem}", stacklevel=3)
    return ops


@dataclass(eq=False)
class MXFP8Tensor:
    data: Tensor  # FP8 e4m3 [M, K]
    scale: Tensor  # an E8M0 byte for each 32 along K, flat, in cuBLAS's swizzled order
    dtype: torch.dtype = torch.bfloat16  # what it stands for
    backend: str = "triton"  # "flashinfer" has the same scales as uint8

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def device(self) -> torch.device:
        return self.data.device

    def size(self, idx: int | None = None) -> Any:
        return self.shape if idx is None else self.data.size(idx)

    def scale_2d(self, K: int | None = None) -> Tensor:
        """A view, still swizzled: [M rounded up to 128, ceil(K / 32) rounded up to 4]."""
        return self.scale.view(swizzled_shape(self.shape[0], self.shape[1] if K is None else K))

    @classmethod
    def from_bf16(cls, x: Tensor, group_size: int = BLOCK, backend: str = "triton") -> "MXFP8Tensor":
        """x [M, K] in bf16, fp16 or fp32. Either backend is quantized by our kernel."""
        _check_source(x)
        if group_size != BLOCK:
            raise ValueError(f"MXFP8's group_size is {BLOCK}, not {group_size}")
        scale = x.new_empty(math.prod(swizzled_shape(*x.shape)), dtype=torch.uint8)
        scale = scale if backend == "flashinfer" else ensure_mxfp8_scale_dtype(scale)
        return cls(x.new_empty(x.shape, dtype=FP8), scale, x.dtype, backend).quantize_(x)

    @uncompiled
    def quantize_(self, x: Tensor) -> "MXFP8Tensor":
        """Refills it from x, of the same shape. `data` and `scale` keep their addresses, and `dtype` stays."""
        _check_source(x)
        validate_mxfp8_tensor(self)
        if x.shape != self.shape:
            raise ValueError(f"x must have this tensor's shape, {list(self.shape)}, not {list(x.shape)}")
        if x.numel():
            require(ops := _operations(self.device), self.device, Check("quantize_mxfp8", x.dtype, width=WHOLE_TILES))
            with running_on(self.device):
                rows = x.to(self.device) if x.stride(1) == 1 else x.new_empty(x.shape, device=self.device).copy_(x)
                ops.quantize_mxfp8(rows, None, 0.0, self.data, self.scale.view(torch.uint8))
        return self

    def copy_(self, x: Tensor) -> "MXFP8Tensor":
        return self.quantize_(x)


def _padded(x: MXFP8Tensor, rows: int, depth: int) -> tuple[Tensor, Tensor]:
    """Codes [rows, depth], and their unswizzled exponents."""
    exponents = unswizzle(x.scale, slice(0, len(x.data)), -(-x.data.shape[1] // BLOCK))
    codes, exponents = (
        F.pad(part, (0, width - part.shape[1], 0, rows - len(part))) if part.shape != (rows, width) else part
        for part, width in ((x.data.view(torch.uint8), depth), (exponents, depth // BLOCK))
    )
    return codes.contiguous().view(FP8), exponents


def _multiply(ops: Operations, a: MXFP8Tensor, b: MXFP8Tensor, dtype: torch.dtype) -> Tensor:
    m, (n, depth) = len(a.data), (size + -size % WHOLE_TILES for size in b.data.shape)
    kernel = "block_scaled_gemm" if ops.tuning.block_scaled else "fp8_gemm"
    require(ops, a.data.device, Check(kernel, dtype))
    operands: list[Tensor] = []
    for codes, exponents in (_padded(a, m, depth), _padded(b, n, depth)):
        operands += (codes, swizzle(exponents)) if ops.tuning.block_scaled else ops.fold_exponents(codes, exponents)
    out = a.data.new_empty(m, n, dtype=dtype)
    getattr(ops, kernel)(*operands, out, Epilogue.STORE)
    return out[:, : len(b.data)].contiguous()


@uncompiled
def mxfp8_gemm(a: MXFP8Tensor, b: MXFP8Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
    """a [M, K] times b [N, K] transposed -> [M, N], by default in a's dtype.

    On sm_89 and sm_90 each row's exponents are folded into one. Values under 2^-14 of their row's largest then lose
    bits, and those under 2^-18 are lost, which matters only where the other operand makes up for them.
    """
    validate_mxfp8_tensor(a, tensor_name="a")
    validate_mxfp8_tensor(b, tensor_name="b")
    device, dtype = a.data.device, out_dtype or getattr(a, "dtype", None) or torch.bfloat16
    if a.data.shape[1] != b.data.shape[1]:
        raise ValueError(f"a [M, K] and b [N, K] must have one K, but have shapes {list(a.size())}, {list(b.size())}")
    if device != b.data.device:
        raise ValueError(f"a and b must be on one device, not on {device} and {b.data.device}")
    if dtype not in DTYPES:
        raise TypeError(f"the result's dtype must be bf16, fp16 or fp32, not {dtype}")
    ops = _operations(device)
    with running_on(device):
        if not a.data.numel() or not b.data.numel():
            return a.data.new_zeros(len(a.data), len(b.data), dtype=dtype)
        if ops.name == FUSED and ops.tuning.has_fp8:
            return _multiply(fused(replace(ops.tuning, short_sums=True)), a, b, dtype)
        if ops.name == FUSED:
            warnings.warn("mxfp8_gemm runs on slow PyTorch operations: this GPU has no FP8 tensor cores", stacklevel=2)
        out = a.data.new_empty(len(a.data), len(b.data), dtype=dtype)
        gemm_twin.block_scaled_gemm(a.data, a.scale, b.data, b.scale, out, Epilogue.STORE)
        return out
