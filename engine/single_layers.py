"""Our kernels as single layers, for a model whose module and weights stay ComfyUI's."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ..kernels.attention.workspace import HEAD_DIMS
from ..kernels.common.hadamard import GROUP, convrot_factor, sylvester
from ..kernels.common.uncompiled import uncompiled
from ..kernels.gemm import Epilogue
from ..kernels.gemm.warp import COLUMNS
from ..kernels.gpu import running_on
from ..kernels.operations import Operations, launch_problem, operations_for
from ..kernels.selfcheck import Use, require
from .formats.precision import Precision, Weight

CHUNK_ROWS = 16384  # of an MLP at a time. LTX's hidden rows are then 512 MiB, where a 3K clip's would be 5.4 GiB


def allocate_constants(device: torch.device) -> None:
    """To be called outside the model: a newer ComfyUI aborts if something that a block allocates outlives it."""
    launch_problem(device)
    convrot_factor(device, torch.bfloat16)
    for head_dim in HEAD_DIMS:
        sylvester(head_dim, device)


def fits_kernels(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and shape[0] % 128 == 0 and shape[1] % GROUP == 0


def use_of(n: int, k: int, has_bias: bool) -> Use:
    return Use(Epilogue.BIASED if has_bias else Epilogue.STORE, k, file_order=True, ragged=n % COLUMNS > 0)


@cache
def _require_kernels(
    precision: Precision, ops: Operations, device: torch.device, dtype: torch.dtype, n: int, k: int, has_bias: bool
) -> None:
    for check in precision.checks(ops.tuning, dtype, [use_of(n, k, has_bias)]):
        require(ops, device, check)


@uncompiled
def quantized_linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """x [..., K] by a weight as files hold it. Only a variant that the loader did not foresee is checked here."""
    (*rows, k), n, device = x.shape, next(iter(weight)).shape[0], x.device
    out = x.new_empty(*rows, n)
    if x.numel():
        _require_kernels(type(weight), ops := operations_for(device), device, x.dtype, n, k, bias is not None)
        with running_on(device):
            weight.multiply(ops, x.contiguous().view(-1, k), out.view(-1, n), bias)
    return out


def is_one_chunk(x: Tensor) -> bool:
    return x.numel() <= CHUNK_ROWS * x.shape[-1]


def in_row_chunks(mlp: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """For an MLP that keeps its input's width."""
    rows = x.reshape(-1, x.shape[-1])
    out = torch.empty_like(rows)
    for chunk, out_chunk in zip(rows.split(CHUNK_ROWS), out.split(CHUNK_ROWS), strict=True):
        out_chunk.copy_(mlp(chunk[None])[0])
    return out.view(x.shape)
