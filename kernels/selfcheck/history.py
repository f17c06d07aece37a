"""What earlier processes learned of a kernel, on this GPU and driver and with this version of our kernels."""

import hashlib
from functools import cache

import torch

from ..common import disk_cache, driver, nvrtc
from ..gpu import driver_version, name_of
from ..operations import FUSED, Operations

TOPIC = "self-checks"


@cache
def _machine(device: torch.device) -> object:
    """None for the CPU, of which nothing is kept."""
    if device.type != "cuda":
        return None
    sources = sorted(path for pattern in ("*.py", "*.cu", "*.cuh") for path in nvrtc.KERNELS.rglob(pattern))
    version = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    gpu = name_of(device), str(torch.cuda.get_device_properties(device).uuid)
    return gpu, driver_version(), driver.cuda_version(), nvrtc.version(), version


def is_kept(ops: Operations, device: torch.device) -> bool:
    return ops.name == FUSED and _machine(device) is not None


def recall(ops: Operations, device: torch.device, fact: object) -> bool:
    return is_kept(ops, device) and bool(disk_cache.read(TOPIC, (_machine(device), ops.tuning, fact)))


def record(ops: Operations, device: torch.device, fact: object, holds: bool = True) -> None:
    if is_kept(ops, device):
        disk_cache.write(TOPIC, (_machine(device), ops.tuning, fact), b"yes" * holds)
