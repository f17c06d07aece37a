"""Loads the checkout as `quickdit`, whatever its folder is called, and picks where kernels run."""

import importlib.util
import os
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).resolve().parents[1]

# With the root on the path, our `nodes` and `kernels` would shadow ComfyUI's and Hugging Face's.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]
spec = importlib.util.spec_from_file_location("quickdit", ROOT / "__init__.py")
sys.modules["quickdit"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["quickdit"])

# Remembered hashes go here, and not into the cache of whoever runs the tests.
_assets = tempfile.TemporaryDirectory()
os.environ["HF_ASSETS_CACHE"] = _assets.name

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    importlib.import_module("quickdit.tests.support.interpreter").fix()
    importlib.import_module("quickdit.tests.support.cuda_on_cpu").install()
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow checks, as CI does")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session", autouse=True)
def nvfp4_instruction():
    from quickdit.tests.support.emulated_nvfp4 import with_instruction

    has_it = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 12
    with nullcontext() if has_it else with_instruction():
        yield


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


@pytest.fixture
def weights(checkpoint):
    return load_file(checkpoint)


@pytest.fixture
def saved(tmp_path):
    def save(weights, metadata=None):
        save_file(weights, tmp_path / "other.safetensors", metadata)
        return tmp_path / "other.safetensors"

    return save


@pytest.fixture
def sharded(oracle, tmp_path):
    """The oracle as diffusers saves it."""
    oracle.save_pretrained(tmp_path / "pipeline" / "transformer", max_shard_size="4MB")
    return tmp_path / "pipeline" / "transformer"


@pytest.fixture(scope="session")
def tiny_pipeline(tmp_path_factory):
    """Its folder."""
    from quickdit.tests.support.tiny_pipeline import save_tiny_pipeline

    return save_tiny_pipeline(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def comfyui_path():
    if "COMFYUI_PATH" not in os.environ:
        pytest.fail("Set COMFYUI_PATH to a ComfyUI checkout, or run scripts/test.py, which fetches one.")
    return os.path.realpath(os.environ["COMFYUI_PATH"])


@pytest.fixture(scope="session")
def elsewhere(tmp_path_factory):
    """Options for a subprocess that imports this checkout as `quickdit`, and compiles instead of interpreting."""
    folder = tmp_path_factory.mktemp("elsewhere")
    (folder / "quickdit").symlink_to(ROOT, target_is_directory=True)
    return {"cwd": folder, "env": {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}}
