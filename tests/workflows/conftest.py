import pytest
from PIL import Image

from quickdit.tests.support import shipped
from quickdit.tests.support.comfyui import Host


@pytest.fixture(scope="session")
def editor_host(comfyui_path, tmp_path_factory):
    """With an empty file wherever a workflow's download link says that a model goes."""
    with Host(tmp_path_factory.mktemp("comfyui"), editor=True) as host:
        for name in shipped.NAMES:
            for model in shipped.models(name):
                (host.base / "models" / model["directory"]).mkdir(exist_ok=True)
                (host.base / "models" / model["directory"] / model["name"]).touch()
            for node, inputs in shipped.nodes(name):
                if node["type"] == "LoadImage":
                    Image.new("RGB", (64, 64)).save(host.base / "input" / inputs["image"])
        yield host
