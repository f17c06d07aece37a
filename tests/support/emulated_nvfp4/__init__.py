"""Builds the kernels with another header for NVFP4's instruction, which only an RTX 50 has."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from quickdit.kernels.common import cuda_launcher, nvrtc

EMULATED = Path(__file__).with_name("nvfp4_instruction.cuh")


@contextmanager
def with_instruction(header: Path = EMULATED) -> Iterator[None]:
    paths = nvrtc.header_paths

    def with_header(source: Path) -> list[Path]:
        return paths(source) + [header] * (header.name in source.read_text(encoding="utf-8"))

    with patch.object(nvrtc, "header_paths", with_header):
        cuda_launcher.load.cache_clear()
        try:
            yield
        finally:
            cuda_launcher.load.cache_clear()
