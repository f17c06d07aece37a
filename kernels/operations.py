"""The few operations that a model is written against: as fused kernels, or as their torch twins."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from . import gpu
from .attention import twin as attention_twin
from .attention.runs import KeyRun, Queries
from .expand import twin as expand_twin
from .fp8 import twin as fp8_twin
from .gemm import twin as gemm_twin
from .quantize import twin as quantize_twin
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
    norm_rope_: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, float], None]
    quantize_keys: Callable[..., KeyRun]
    quantize_queries: Callable[..., Queries]
    attend: Callable[[Queries, KeyRun | None, KeyRun, Tensor], None]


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
        quantize_keys=partial(attention_twin.quantize_keys, tuning=tuning),
        quantize_queries=attention_twin.quantize_queries,
        attend=attention_twin.attend,
    )


@cache
def fused(tuning: gpu.Tuning) -> Operations:
    # Imported here because Triton may be missing.
    from .attention import kernel as attention_kernel
    from .attention import prepare
    from .expand import kernel as expand_kernel
    from .fp8 import kernel as fp8_kernel
    from .gemm import block_scaled, hopper, int4
    from .gemm import kernel as gemm_kernel
    from .quantize import kernel as quantize_kernel
    from .rope import kernel as rope_kernel

    return Operations(
        name=FUSED,
        tuning=tuning,
        rotate_quantize=quantize_kernel.rotate_quantize,
        int8_gemm=hopper.int8_gemm if tuning.cuda_gemm else partial(gemm_kernel.row_scaled_gemm, tuning=tuning),
        quantize_fp8=fp8_kernel.quantize_fp8,
        fold_exponents=fp8_kernel.fold_exponents,
        fp8_gemm=partial(gemm_kernel.row_scaled_gemm, tuning=tuning),
        quantize_mxfp8_=partial(fp8_kernel.quantize_mxfp8_, tuning=tuning),
        block_scaled_gemm=partial(block_scaled.block_scaled_gemm, tuning=tuning),
        expand_int4=expand_kernel.expand_int4,
        expand_low_rank=expand_kernel.expand_low_rank,
        quantize_int4=quantize_kernel.quantize_int4,
        int4_gemm=partial(int4.int4_gemm, tuning=tuning),
        norm_rope_=rope_kernel.norm_rope_,
        quantize_keys=partial(prepare.quantize_keys, tuning=tuning),
        quantize_queries=prepare.quantize_queries,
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
    """Why the fused kernels cannot run on this GPU, and what would mend it. None if they can, and on the CPU."""
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip:
        kind = "an AMD GPU" if device.type == "cuda" else f"the device '{device}'"
        return f"they need an NVIDIA GPU, and this is {kind}"
    if (generation := gpu.generation_of(device)) < gpu.OLDEST_GENERATION:
        return f"they need an RTX 30 or newer (compute capability 8.0), and this GPU has {generation / 10}"
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error}). Install `triton`, or `triton-windows` on Windows"
    if tuple(int(part) for part in triton.__version__.split(".")[:2]) < OLDEST_TRITON:
        return f"they need Triton 3.6 or newer, and this is {triton.__version__}. Update torch and Triton together"
    try:
        # Importing proves little: Triton builds its launcher with the system's C compiler at the first launch.
        with torch.cuda.device(device):
            ones = torch.ones(1, 256, dtype=torch.bfloat16, device=device)
            fused(gpu.tuning_for(generation)).rotate_quantize(ones, None, 0.0)
            torch.cuda.synchronize()
    except torch.OutOfMemoryError:
        raise  # passing, so not to be remembered as this GPU's verdict
    except Exception as error:
        return (
            f"Triton could not launch one ({type(error).__name__}: {error}). It needs a current driver, a C compiler "
            "and Python's headers; ComfyUI's portable build lacks Python's `include` and `libs` folders"
        )
    return None
