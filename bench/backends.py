"""Refuses to measure unless both sides run their real kernels."""

import os
import sys

import comfy_kitchen as ck
import torch

from ..kernels.operations import launch_problem


def require_cuda_backend() -> None:
    """Beating comfy-kitchen's pure-Python build would prove nothing."""
    for operation in ("int8_linear", "adaln", "rms_rope"):
        if (backend := ck.registry.get_capable_backend(operation)) != "cuda":
            reason = ck.list_backends()["cuda"]["unavailable_reason"]
            raise SystemExit(
                f"comfy-kitchen would run {operation} on its '{backend}' backend ({reason}). "
                "Its CUDA kernels need a torch built for CUDA 13, and driver 580 or newer."
            )


def import_comfyui() -> None:
    sys.path.insert(0, os.environ["COMFYUI_PATH"])
    import comfy.quant_ops  # noqa: F401 (it chooses comfy-kitchen's backends)

    require_cuda_backend()


def require_both_sides_kernels(device: torch.device) -> None:
    if device.type != "cuda":
        raise SystemExit(f"This needs an NVIDIA GPU, and torch {torch.__version__} sees none.")
    if problem := launch_problem(device):
        raise SystemExit(f"The fused kernels cannot run: {problem}")
    require_cuda_backend()
