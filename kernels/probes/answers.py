"""What a kernel is asked, and what its wrong answers say about the cause."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..gemm import Epilogue

if TYPE_CHECKING:
    from ..operations import Operations
else:
    Operations = Any  # that module imports the probes

TOLERANCE = 0.02  # bf16 results round by 0.4%, and every known misreading is off by a tenth or more


class Use(NamedTuple):
    """All that a layer's kernels are compiled for, besides its dtype."""

    epilogue: Epilogue
    width: int  # of its input
    modulated: bool = False
    file_order: bool = False  # its weight is not rearranged
    ragged: bool = False  # its weight's rows do not fill the last tile


class Check(NamedTuple):
    """A kernel, and all that makes it compile to other code."""

    kernel: str
    dtype: Any = None  # None for a kernel that has one variant
    epilogue: Epilogue = Epilogue.STORE
    width: int = 0  # of a quantizer's input, or of attention's heads
    ragged: bool = False
    long: bool = False  # an FP8 sum
    modulated: bool = False
    file_order: bool = False
    masked: bool = False
    rope: bool = False  # attention gives q and k their norm and RoPE

    def __str__(self) -> str:
        if self.dtype is None:
            return self.kernel
        kind = f"{self.width} wide" if self.width else self.epilogue.name.lower()
        flags = [name.replace("_", " ") for name, value in self._asdict().items() if value is True]
        return f"{self.kernel} ({', '.join([str(self.dtype).removeprefix('torch.'), kind, *flags])})"


class Answer(NamedTuple):
    question: str
    found: Tensor
    expected: Tensor
    misreadings: Mapping[str, Sequence[Tensor]]  # what each known fault would give
    cause: str | None = None  # of a wrong answer, when all those before it are right
    has_one_scale: bool = True  # a wrong scale would multiply all of it
    tolerance: float = TOLERANCE


class Probe(NamedTuple):
    """How the self-check asks one kernel."""

    answers: Callable[[Operations, torch.device, Check], list[Answer]]
    variant: Callable[[Check, Use], Check] = lambda check, use: check  # that a layer runs
    under_load: Any = None  # a check, its rows and a generator -> a job that takes `Operations` and gives a tensor


def _differs(found: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> Tensor:
    return ~torch.isclose(found.float(), expected.float(), rtol=tolerance, atol=1e-3)


def _cause(answer: Answer, answers: Sequence[Answer]) -> str | None:
    if not answer.found.isfinite().all():
        return "it gives NaN or infinity, or leaves results unwritten"
    factor, scaled = (answer.found / answer.expected).median().item(), [x for x in answers if x.has_one_scale]
    if factor and not any(_differs(other.found, factor * other.expected).any() for other in [answer, *scaled]):
        return f"it applies a wrong scale: every result is {factor:.3g} times what it should be"
    for name, results in answer.misreadings.items():
        if any(not _differs(answer.found, result).any() for result in results):
            return name
    return answer.cause


def diagnose(answers: Sequence[Answer]) -> str | None:
    """The first wrong answer, with its cause if that is a known one."""
    for answer in answers:
        if len(wrong := _differs(answer.found, answer.expected, answer.tolerance).nonzero()):
            place, cause = tuple(wrong[0].tolist()), _cause(answer, answers)
            values = f"expected {answer.expected[place]:.6g}, found {answer.found[place]:.6g}"
            return f"for {answer.question}, at {list(place)}: {values}" + (f". So {cause}" if cause else "")
    return None
