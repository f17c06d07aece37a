"""Runs the CUDA kernels on the CPU: g++ compiles their own source, with the headers here in place of the PTX ones.

That tests their indexing, arithmetic, waits and barriers. It says nothing of the PTX itself, or of speed.
"""

import ctypes
import hashlib
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from quickdit.kernels import operations
from quickdit.kernels.common import cuda_launcher, driver, nvrtc
from quickdit.tests.support.programs import needed

HERE = Path(__file__).parent
BUILDS = Path(tempfile.gettempdir(), f"quickdit-cuda-on-cpu-{os.getuid()}")
# A misaligned load ends a GPU's context, so here it ends the process.
FLAGS = [
    "-std=c++17",
    "-O1",
    "-march=native",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-w",
]
FLAGS += ["-fsanitize=alignment", "-fno-sanitize-recover=alignment"]


class OnCpu:
    def __init__(self, kernel, edit=str):
        """`edit` changes the text of the kernel's source and headers."""
        macros = cuda_launcher.macros_of(kernel) | {"SHARED_BYTES": kernel.shared_bytes}
        files = {path.name: edit(path.read_text()) for path in [*nvrtc.header_paths(kernel.source), kernel.source]}
        files |= {path.name: path.read_text() for pattern in ("*.cuh", "*.h") for path in HERE.glob(pattern)}
        files["main.cpp"] = "\n".join(
            [
                *(f"#define {name} {macros[name]}" for name in ("THREADS", "SHARED_BYTES")),
                '#include "threads.h"\n#include <deque>\n#include <map>',  # before a macro can reach them
                *(f"#define {name} {value}" for name, value in macros.items()),
                f'#include "{kernel.source.name}"',
                'extern "C" __attribute__((visibility("default"))) void launch(int first, int blocks, void** given) {',
                f"threads::launch({kernel.name}, first, blocks, given); }}",
            ]
        )
        library = BUILDS / f"{hashlib.sha256(repr((sorted(files.items()), FLAGS)).encode()).hexdigest()}.so"
        if not library.exists():
            BUILDS.mkdir(mode=0o700, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=BUILDS) as folder:
                for name, text in files.items():
                    Path(folder, name).write_text(text)
                subprocess.run([needed("g++"), *FLAGS, "main.cpp", "-o", "main.so"], cwd=folder, check=True)
                shutil.move(Path(folder, "main.so"), library)
        self._launch = ctypes.PyDLL(library).launch

    def launch(self, grid, arguments, first=0):
        """The blocks before `first` are left out."""
        self._launch(first, *grid, driver.addresses_of(arguments))


def install():
    cuda_launcher.load = cache(lambda kernel, _device: OnCpu(kernel))
    # Hopper's GEMM alone is not emulated. The other one takes its place in the tests of Hopper's path.
    operations.DECLARED["int8_gemm"] = operations.DECLARED["int8_gemm"]._replace(on_hopper=None)
