"""The few operations that a model is written against: as fused kernels, or as their torch twins."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from . import gpu
from .attention import kernel as attention_kernel
from .attention import keys
from .attention import twin as attention_twin
from .attention.segments import KeySegment
from .common import cuda_launcher
from .expand import twin as expand_twin
from .fp8 import twin as fp8_twin
from .gemm import hopper, int4, warp
from .gemm import twin as gemm_twin
from .quantize import rotate
from .quantize import twin as quantize_twin
from .rope import NormRope
from .rope import kernel as rope_kernel
from .rope import twin as rope_twin

OLDEST_TRITON = (3, 6)
DTYPES = (torch.bfloat16, torch.float16, torch.float32)  # the floats that kernels read and write
FUSED = "fused kernels"


@dataclass(frozen=True, eq=False)
class Operations:
    """The twins document each signature."""

    name: str
    tuning: gpu.Tuning
    rotate_quantize: Callable[..., tuple[Tensor, Tensor]]
    int8_gemm: Callable[..., None]
    quantize_fp8: Callable[..., tuple[Tensor, Tensor]]
    fold_exponents: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    fp8_gemm: Callable[..., None]
    quantize_mxfp8_: Callable[..., None]
    block_scaled_gemm: Callable[..., None]
    expand_int4: Callable[..., Tensor]
    expand_low_rank: Callable[..., Tensor]
    quantize_int4: Callable[..., tuple[Tensor, Tensor, Tensor]]
    int4_gemm: Callable[..., None]
    norm_rope_: Callable[[Tensor, NormRope], None]
    quantize_keys: Callable[..., KeySegment]
    attend: Callable[..., None]

    def missing_triton(self) -> str | None:
        """Why those of these operations that are written in Triton run as their twins, if they do."""
        return triton_problem() if self.name == FUSED else None


@cache
def twins(tuning: gpu.Tuning) -> Operations:
    return Operations(
        name="torch operations",
        tuning=tuning,
        rotate_quantize=quantize_twin.rotate_quantize,
        int8_gemm=gemm_twin.row_scaled_gemm,
        quantize_fp8=fp8_twin.quantize_fp8,
        fold_exponents=fp8_twin.fold_exponents,
        fp8_gemm=gemm_twin.row_scaled_gemm,
        quantize_mxfp8_=fp8_twin.quantize_mxfp8_,
        block_scaled_gemm=gemm_twin.block_scaled_gemm,
        expand_int4=expand_twin.expand_int4,
        expand_low_rank=expand_twin.expand_low_rank,
        quantize_int4=quantize_twin.quantize_int4,
        int4_gemm=gemm_twin.int4_gemm,
        norm_rope_=rope_twin.norm_rope_,
        quantize_keys=attention_twin.quantize_keys,
        attend=attention_twin.attend,
    )


@cache
def fused(tuning: gpu.Tuning) -> Operations:
    def in_triton(name: str, module: str, **options: object) -> Callable[..., Any]:
        """Imported at its first call, since `int8` and attention need no Triton. Without Triton it is the twin:
        whoever chooses a precision asks `missing_triton`, and warns."""

        @cache
        def operation() -> Callable[..., Any]:
            if triton_problem():
                return getattr(twins(tuning), name)
            return partial(getattr(import_module(f".{module}", __package__), name), **options)

        return lambda *arguments: operation()(*arguments)

    return Operations(
        name=FUSED,
        tuning=tuning,
        rotate_quantize=rotate.rotate_quantize,
        int8_gemm=hopper.int8_gemm if tuning.hopper else warp.row_scaled_gemm,
        quantize_fp8=in_triton("quantize_fp8", "fp8.kernel"),
        fold_exponents=in_triton("fold_exponents", "fp8.kernel"),
        fp8_gemm=in_triton("fp8_gemm", "gemm.hopper_fp8", tuning=tuning) if tuning.hopper else warp.row_scaled_gemm,
        quantize_mxfp8_=in_triton("quantize_mxfp8_", "fp8.kernel", tuning=tuning),
        block_scaled_gemm=in_triton("block_scaled_gemm", "gemm.block_scaled", tuning=tuning),
        expand_int4=in_triton("expand_int4", "expand.kernel"),
        expand_low_rank=in_triton("expand_low_rank", "expand.kernel"),
        quantize_int4=in_triton("quantize_int4", "quantize.int4"),
        int4_gemm=partial(int4.int4_gemm, tuning=tuning),
        norm_rope_=rope_kernel.norm_rope_,
        quantize_keys=keys.quantize_keys,
        attend=partial(attention_kernel.attend, tuning=tuning),
    )


def operations_for(device: torch.device) -> Operations:
    if device.type == "cpu":
        return twins(gpu.CPU)
    if launch_problem(device):
        return twins(gpu.TUNINGS[86])  # such a GPU may have no FP8 type
    return fused(gpu.tuning_for(gpu.generation_of(device)))


@cache
def launch_problem(device: torch.device) -> str | None:
    """Why the fused kernels cannot run on this GPU, and what would fix it. None if they can, and on the CPU."""
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip:
        kind = "an AMD GPU" if device.type == "cuda" else f"the device '{device}'"
        return f"they need an NVIDIA GPU, and this is {kind}"
    if (generation := gpu.generation_of(device)) < gpu.OLDEST_GENERATION:
        return f"they need an RTX 30 or newer (compute capability 8.0), and this GPU has {generation / 10}"
    try:
        with torch.cuda.device(device):  # not launched: only the self-check may run a kernel for the first time
            cuda_launcher.load(rotate.rotation_kernel(torch.bfloat16, 256, False, False), device)
    except torch.OutOfMemoryError:
        raise  # passing, so not to be remembered as this GPU's verdict
    except (OSError, RuntimeError, AttributeError) as error:
        return (
            f"one could not be compiled and loaded ({error}). Update NVIDIA's driver, and use a torch that is built "
            "for CUDA 12 or 13"
        )
    return None


@cache
def triton_problem() -> str | None:
    """Why the kernels that are written in Triton cannot run, with the command that fixes it."""
    package = "triton-windows" if sys.platform == "win32" else "triton"
    fix = f'To install it, run: "{sys.executable}" -m pip install "{package}>=3.6"'
    try:
        import triton
    except (ImportError, OSError) as error:
        return f"Triton cannot be imported ({error}). {fix}"
    if tuple(int(part) for part in triton.__version__.split(".")[:2]) < OLDEST_TRITON:
        return f"Triton must be 3.6 or newer, and this is {triton.__version__}. {fix}"
    return None
