import pytest
from PIL import Image

from quickdit.tests.support import shipped
from quickdit.tests.support.comfyui import ComfyUI


@pytest.fixture(scope="session")
def editor_server(comfyui_path, tmp_path_factory):
    """With an empty file wherever a workflow's download link says that a model goes."""
    with ComfyUI(tmp_path_factory.mktemp("comfyui"), editor=True) as comfyui:
        for name in shipped.NAMES:
            for model in shipped.models(name):
                (comfyui.base / "models" / model["directory"]).mkdir(exist_ok=True)
                (comfyui.base / "models" / model["directory"] / model["name"]).touch()
            for node, inputs in shipped.nodes(name):
                if node["type"] == "LoadImage":
                    Image.new("RGB", (64, 64)).save(comfyui.base / "input" / inputs["image"])
        yield comfyui
