"""Our kernels as single layers, for a model whose module and weights stay the host's."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels.attention.workspace import HEAD_DIMS
from ..kernels.formats.int8 import RotatedInt8
from ..kernels.gemm import Epilogue
from ..kernels.gpu import running_on
from ..kernels.hadamard import GROUP, convrot_factor, sylvester
from ..kernels.operations import launch_problem, operations_for

PANEL_ROWS = 16384  # of an MLP at a time. LTX's hidden rows are then 512 MiB, where a 3K clip's would be 5.4 GiB


def allocate_constants(device: torch.device) -> None:
    """To be called outside the model: newer hosts abort if something that a block allocates outlives it."""
    launch_problem(device)
    convrot_factor(device, torch.bfloat16)
    for head_dim in HEAD_DIMS:
        sylvester(head_dim, device)


def fits_int8_kernels(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and shape[0] % 128 == 0 and shape[1] % GROUP == 0


def int8_linear(x: Tensor, weight: RotatedInt8, bias: Tensor | None) -> Tensor:
    """x [..., K] by a weight as files hold it."""
    out = x.new_empty(*x.shape[:-1], len(weight.codes))
    if x.numel():
        ops, epilogue = operations_for(x.device), Epilogue.STORE if bias is None else Epilogue.BIASED
        with running_on(x.device):
            activations = ops.rotate_quantize(x.reshape(-1, x.shape[-1]).contiguous(), None, 0.0, True)
            ops.int8_gemm(*activations, *weight, out.view(-1, out.shape[-1]), epilogue, bias)
    return out


def in_row_panels(mlp: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """For an MLP that keeps its input's width."""
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) <= PANEL_ROWS:
        return mlp(x)
    out = torch.empty_like(rows)
    for panel, out_panel in zip(rows.split(PANEL_ROWS), out.split(PANEL_ROWS), strict=True):
        out_panel.copy_(mlp(panel[None])[0])
    return out.view(x.shape)
