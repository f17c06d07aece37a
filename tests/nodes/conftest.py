import shutil

import pytest
from safetensors.torch import load_file

from quickdit.tests.support import ltx_jobs
from quickdit.tests.support.comfyui import ComfyUI
from quickdit.tests.support.fake_hub import FakeHub
from quickdit.tests.support.family_jobs import float_file
from quickdit.tests.support.random_weights import quantized_by_kitchen
from quickdit.tests.support.small_jobs import on_machine
from quickdit.tests.support.workflows import node


@pytest.fixture(scope="session")
def comfyui_hub():
    with FakeHub() as hub:
        yield hub


@pytest.fixture(scope="session")
def comfyui(comfyui_path, tmp_path_factory, checkpoint, comfyui_hub):
    # fp32 on a GPU too, so that results can be held against diffusers.
    with ComfyUI(tmp_path_factory.mktemp("comfyui"), ["--fp32-unet"], comfyui_hub.environment) as running:
        shutil.copy(checkpoint, running.models)
        yield running


@pytest.fixture
def comfyui_catalog(comfyui):
    def use(path):
        assert comfyui.run({"catalog": node("StandInCatalog", path=str(path))}).error is None

    yield use
    use("")


@pytest.fixture
def machine(comfyui):
    def pretend(**changes):
        assert comfyui.run(on_machine(**changes)).error is None

    yield pretend
    pretend()


@pytest.fixture
def fresh_copy(comfyui, checkpoint, request):
    """A name that ComfyUI has not loaded yet."""
    return shutil.copy(checkpoint, comfyui.models / f"{request.node.name}.safetensors").name


@pytest.fixture(scope="session")
def ltx_files(comfyui):
    path = shutil.copy(comfyui.models / float_file(comfyui, "ltx-2.3"), comfyui.models / ltx_jobs.FLOAT)
    weights = {f"model.diffusion_model.{key}": x for key, x in quantized_by_kitchen(load_file(path)).items()}
    ltx_jobs.save_ltx(comfyui, ltx_jobs.INT8, weights)
