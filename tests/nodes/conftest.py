import shutil

import pytest
from safetensors.torch import load_file

from quickdit.tests.support import ltx_jobs
from quickdit.tests.support.comfyui import Host
from quickdit.tests.support.fake_hub import FakeHub
from quickdit.tests.support.random_weights import quantized_by_kitchen
from quickdit.tests.support.workflows import node


@pytest.fixture(scope="session")
def hosts_hub():
    with FakeHub() as hub:
        yield hub


@pytest.fixture(scope="session")
def host(comfyui_path, tmp_path_factory, checkpoint, hosts_hub):
    # fp32 on a GPU too, so that results can be held against diffusers.
    with Host(tmp_path_factory.mktemp("comfyui"), ["--fp32-unet"], hosts_hub.environment) as running:
        shutil.copy(checkpoint, running.models)
        yield running


@pytest.fixture
def hosts_catalog(host):
    def use(path):
        assert host.run({"catalog": node("StandInCatalog", path=str(path))}).error is None

    yield use
    use("")


@pytest.fixture
def machine(host):
    def pretend(has_latent_format=True, launch_problem=""):
        change = node("StandInMachine", has_latent_format=has_latent_format, launch_problem=launch_problem)
        assert host.run({"machine": change}).error is None

    yield pretend
    pretend()


@pytest.fixture
def fresh_copy(host, checkpoint, request):
    """A name that ComfyUI has not loaded yet."""
    return shutil.copy(checkpoint, host.models / f"{request.node.name}.safetensors").name


@pytest.fixture(scope="session")
def ltx_files(host):
    path = host.models / ltx_jobs.FLOAT
    assert host.run({"write": node("StandInWriteLtx", path=str(path))}).error is None
    weights = {f"model.diffusion_model.{key}": x for key, x in quantized_by_kitchen(load_file(path)).items()}
    ltx_jobs.save_ltx(host, ltx_jobs.INT8, weights)
