"""What is read off a job that has run."""

from torch import Tensor

from ..engine.qwen_image21.model import Prefix


def streamed_bytes(prefix: Prefix) -> int:
    """What each step against a job's prefix copies from RAM, of the weights and of the prefix."""
    return prefix._owner.weights.streamed_bytes + prefix._rows[0].runs.streamed_bytes


def relative_error(result: Tensor, expected: Tensor) -> float:
    return ((result.double() - expected.double()).norm() / expected.double().norm()).item()
