"""The orthogonal matrices that spread an outlier channel over its neighbours before quantizing."""

from functools import cache

import torch
from torch import Tensor

GROUP = 256  # channels that ConvRot mixes


@cache
def convrot_factor(device: torch.device, dtype: torch.dtype) -> Tensor:
    """[16, 16]. Its Kronecker square is ConvRot's matrix: symmetric, its own inverse, and not Sylvester's."""
    base = 0.5 - torch.eye(4, device="cpu").flip(0)
    return torch.kron(base, base).to(device, dtype)


def convrot(x: Tensor, group: int = GROUP) -> Tensor:
    """fp32 [N, K] rotated as in stock's files, in groups of a power of 4. Rotating twice gives x back.

    By sums in a fixed order: a matrix product's bits would depend on the processor, its threads and TF32.
    """
    y = x.reshape(-1, group).T.clone(memory_format=torch.contiguous_format)  # transposed, so that every slice is long
    stride = x.numel() // group
    spare = torch.empty_like(y)
    while stride < y.numel():
        (a, b, c, d), out = y.view(-1, 4, stride).unbind(1), spare.view(-1, 4, stride).unbind(1)
        for first, second, plus, minus in ((a + b, c - d, *out[:2]), (c + d, a - b, *out[2:])):
            torch.add(first, second, out=plus)
            torch.sub(first, second, out=minus)
        y, spare, stride = spare, y, 4 * stride
    return y.mul_(group**-0.5).T.contiguous().view(x.shape)


def transpose_groups(x: Tensor) -> Tensor:
    """[N, K] with each group of 256 transposed as 16 x 16: between a file's channel order and the kernels'."""
    return x.reshape(-1, 16, 16).transpose(1, 2).reshape(x.shape)


@cache
def sylvester(size: int, device: torch.device) -> Tensor:
    """bf16 [size, size] of +1 and -1. Left unnormalized to stay exact: it scales a dot product by `size`."""
    matrix = torch.ones(1, 1, device="cpu")
    while len(matrix) < size:
        matrix = torch.kron(matrix, matrix.new_tensor([[1.0, 1.0], [1.0, -1.0]]))
    return matrix.to(device, torch.bfloat16)
