import pytest
import torch

from quickdit.tests.support.comfyui import ComfyUI


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """The jobs are too small to gain from threads, which crawl on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def comfyui(comfyui_path, tmp_path_factory):
    # fp32 on a GPU too, so that results can be held against those of a release on a CPU.
    with ComfyUI(tmp_path_factory.mktemp("comfyui"), ["--fp32-unet"], {"OMP_NUM_THREADS": "1"}) as running:
        yield running


@pytest.fixture(scope="session")
def object_info(comfyui):
    return comfyui.request("/object_info")
