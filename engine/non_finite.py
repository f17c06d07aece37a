"""Stops a job at a NaN or an infinity, and finds where it came from."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..kernels.common.tensors import Tensors
from ..kernels.operations import Operations

AfterBlock = Callable[[Tensor], None]  # given the residual stream


def all_finite(value: object) -> bool:
    """Of a tensor, or of the tensors in nested tuples and lists. INT8 and FP8 codes show a fault in their scales."""
    if isinstance(value, tuple | list | Tensors):
        return all(all_finite(part) for part in value)
    return not isinstance(value, Tensor) or value.itemsize == 1 or bool(value.isfinite().all())


def finite_flag(record: Tensors) -> Tensor:
    """A number that is finite if all of the record is. It does not wait for the GPU."""
    return torch.stack([extreme.float() for x in record if x.itemsize > 1 for extreme in x.aminmax()]).mul(0).sum()


def raise_with_cause(
    stage: str, inputs: Mapping[str, Tensor], ops: Operations, repeat: Callable[[Operations, AfterBlock], object]
) -> NoReturn:
    """Repeats a stage that gave a non-finite result, this time checking every operation, which is too slow always."""
    for name, tensor in inputs.items():
        if not all_finite(tensor):
            raise FloatingPointError(f"{stage} stopped, because its {name} holds NaN or infinity. Check what made it.")
    block = 0

    def fail(where: str) -> NoReturn:
        raise FloatingPointError(
            f"{stage} gave NaN or infinity, first {where}. Try the precision exact. If that fails too, the model, "
            "a LoRA or an input has values that are too large. If it works, please report this."
        )

    def checked(name: str, operation: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            result = operation(*args)
            if not all_finite((args, result)):
                fail(f"in block {block}, at {name} ({ops.name})")
            return result

        return run

    def after_block(x: Tensor) -> None:
        nonlocal block
        if not all_finite(x):
            fail(f"at the end of block {block}")
        block += 1

    watched: dict[str, Any] = {name: checked(name, value) for name, value in vars(ops).items() if callable(value)}
    if not all_finite(repeat(replace(ops, **watched), after_block)):
        fail("after the last block")
    raise FloatingPointError(
        f"{stage} gave NaN or infinity on {ops.name}, but not when repeated on the same inputs. "
        "Your GPU or its driver may be unstable. Check its overclocking and temperature."
    )
