"""Loads the checkout as `quickdit`, whatever its folder is called, and picks where kernels run."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

ROOT = Path(__file__).resolve().parents[1]

# With the root on the path, our `nodes` and `kernels` would shadow ComfyUI's and Hugging Face's.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]
spec = importlib.util.spec_from_file_location("quickdit", ROOT / "__init__.py")
sys.modules["quickdit"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["quickdit"])

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    importlib.import_module("quickdit.tests.support.interpreter").mend()
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def oracle():
    from quickdit.tests.support.oracle import diffusers_model

    return diffusers_model()


@pytest.fixture(scope="session")
def checkpoint(oracle, tmp_path_factory):
    """The oracle's weights as a bf16 file with a split MLP."""
    path = tmp_path_factory.mktemp("models") / "small.safetensors"
    save_file({key: weight.bfloat16() for key, weight in oracle.state_dict().items()}, path)
    return path


@pytest.fixture(scope="session")
def elsewhere(tmp_path_factory):
    """Options for a subprocess that imports this checkout as `quickdit`, and compiles instead of interpreting."""
    folder = tmp_path_factory.mktemp("elsewhere")
    (folder / "quickdit").symlink_to(ROOT, target_is_directory=True)
    return {"cwd": folder, "env": {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}}
