"""The few operations that a model is written against. Each is declared once: its twin, its kernel and its probe."""

# ruff: noqa: RUF009 (each default is a dataclass field)
import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import gpu
from .attention import kernel as attention_kernel
from .attention import keys
from .attention import twin as attention_twin
from .attention.segments import KeySegment
from .common import cuda_launcher, e2m1
from .common.four_bit import FourBitRows
from .common.hadamard import GROUP
from .common.nibbles import CODEBOOK_GROUP
from .expand import twin as expand_twin
from .fp8 import twin as fp8_twin
from .fp8.exponents import BLOCK
from .gemm import four_bit, hopper, warp
from .gemm import twin as gemm_twin
from .probes import attention, operands, quantizers, rope
from .probes.answers import Probe
from .probes.gemm import NVFP4_QUESTIONS, of_expander, of_gemm
from .probes.quantizers import E2M1_VALUES, Asking, of_four_bit_quantizer, of_quantizer
from .quantize import four_bit as four_bit_quantizer
from .quantize import rotate
from .quantize import twin as quantize_twin
from .rope import kernel as rope_kernel
from .rope import twin as rope_twin

OLDEST_TRITON = (3, 6)
DTYPES = (torch.bfloat16, torch.float16, torch.float32)  # the floats that kernels read and write
FUSED = "fused kernels"
Kernel = Callable[..., Any] | str  # a launcher, or the module of one that needs Triton. It may take a `tuning`


class Declaration(NamedTuple):
    twin: Callable[..., Any]  # it documents the signature
    kernel: Kernel
    probe: Probe | None  # None for a kernel that the next one's probe calls too
    on_hopper: Kernel | None = None
    label: str = ""  # in the self-check, if not the operation's name

    def kernel_for(self, tuning: gpu.Tuning) -> Kernel:
        return (tuning.hopper and self.on_hopper) or self.kernel


def _declare(*declaration: Any, **options: Any) -> Any:
    return field(metadata={"declaration": Declaration(*declaration, **options)})


@dataclass(frozen=True, eq=False)
class Operations:
    name: str
    tuning: gpu.Tuning
    rotate_quantize: Callable[..., tuple[Tensor, Tensor]] = _declare(
        quantize_twin.rotate_quantize,
        rotate.rotate_quantize,
        of_quantizer(Asking(quantizers.rotate_quantize, rotates=True), two_orders=True),
    )
    int8_gemm: Callable[..., None] = _declare(
        gemm_twin.row_scaled_gemm, warp.row_scaled_gemm, of_gemm(operands.int8_gemm, BLOCK), on_hopper=hopper.int8_gemm
    )
    quantize_fp8: Callable[..., tuple[Tensor, Tensor]] = _declare(
        fp8_twin.quantize_fp8, "fp8.kernel", of_quantizer(Asking(quantizers.quantize_fp8))
    )
    fold_exponents: Callable[..., tuple[Tensor, Tensor]] = _declare(fp8_twin.fold_exponents, "fp8.kernel", None)
    fp8_gemm: Callable[..., None] = _declare(
        gemm_twin.row_scaled_gemm,
        warp.row_scaled_gemm,
        of_gemm(operands.fp8_gemm, BLOCK, has_long_sums=True),
        on_hopper="gemm.hopper_fp8",
    )
    quantize_mxfp8: Callable[..., None] = _declare(
        fp8_twin.quantize_mxfp8, "fp8.kernel", of_quantizer(Asking(quantizers.quantize_mxfp8, group=BLOCK))
    )
    block_scaled_gemm: Callable[..., None] = _declare(
        gemm_twin.block_scaled_gemm, "gemm.block_scaled", of_gemm(operands.block_scaled_gemm, BLOCK)
    )
    expand_int4: Callable[..., Tensor] = _declare(
        expand_twin.expand_int4, "expand.kernel", of_expander(operands.expand_int4, CODEBOOK_GROUP)
    )
    expand_low_rank: Callable[..., Tensor] = _declare(
        expand_twin.expand_low_rank, "expand.kernel", of_expander(operands.expand_low_rank, GROUP)
    )
    quantize_int4: Callable[..., FourBitRows] = _declare(
        quantize_twin.quantize_int4,
        four_bit_quantizer.quantize_int4,
        of_four_bit_quantizer("quantize_int4", True, GROUP),
    )
    int4_gemm: Callable[..., None] = _declare(
        gemm_twin.int4_gemm, four_bit.int4_gemm, of_gemm(operands.int4_gemm, GROUP)
    )
    quantize_nvfp4: Callable[..., FourBitRows] = _declare(
        quantize_twin.quantize_nvfp4,
        four_bit_quantizer.quantize_nvfp4,
        of_four_bit_quantizer("quantize_nvfp4", False, e2m1.BLOCK, E2M1_VALUES),
    )
    nvfp4_gemm: Callable[..., None] = _declare(
        gemm_twin.nvfp4_gemm, four_bit.nvfp4_gemm, of_gemm(operands.nvfp4_gemm, e2m1.BLOCK, questions=NVFP4_QUESTIONS)
    )
    norm_rope_: Callable[..., None] = _declare(
        rope_twin.norm_rope_, rope_kernel.norm_rope_, Probe(rope.answers), label="norm_rope"
    )
    quantize_keys: Callable[..., KeySegment] = _declare(attention_twin.quantize_keys, keys.quantize_keys, None)
    attend: Callable[..., None] = _declare(
        attention_twin.attend, attention_kernel.attend, attention.PROBE, label="attention"
    )

    def missing_triton(self, names: Iterable[str] | None = None) -> str | None:
        """Why some of these operations, or of all, run as their twins, if they do."""
        needs_it = names is None or any(isinstance(DECLARED[name].kernel_for(self.tuning), str) for name in names)
        return triton_problem() if self.name == FUSED and needs_it else None


DECLARED: dict[str, Declaration] = {x.name: x.metadata["declaration"] for x in fields(Operations) if x.metadata}
PROBES = {declared.label or name: declared.probe for name, declared in DECLARED.items() if declared.probe}


@cache
def twins(tuning: gpu.Tuning) -> Operations:
    return Operations("PyTorch operations", tuning, *(declared.twin for declared in DECLARED.values()))


def _launcher(name: str, kernel: Kernel, tuning: gpu.Tuning) -> Callable[..., Any]:
    """Triton is imported at the first call that needs it. Without it that is the twin: see `missing_triton`."""
    if not isinstance(kernel, str):
        return partial(kernel, tuning=tuning) if "tuning" in inspect.signature(kernel).parameters else kernel

    @cache
    def imported() -> Callable[..., Any]:
        launcher = DECLARED[name].twin if triton_problem() else getattr(import_module(f".{kernel}", __package__), name)
        return _launcher(name, launcher, tuning)

    return lambda *arguments: imported()(*arguments)


@cache
def fused(tuning: gpu.Tuning) -> Operations:
    return Operations(FUSED, tuning, *(_launcher(name, x.kernel_for(tuning), tuning) for name, x in DECLARED.items()))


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
