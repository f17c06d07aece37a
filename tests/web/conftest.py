from contextlib import ExitStack
from functools import cache

import pytest

from quickdit.tests.support.comfyui import ComfyUI
from quickdit.tests.support.editor import NEWEST, open_editor
from quickdit.tests.support.fake_hub import FakeHub
from quickdit.tests.support.pinned_demo import put_model

FRONT_ENDS = {"comfyuis": [], "newest": ["--front-end-root", NEWEST]}


@pytest.fixture(scope="module")
def hub():
    with FakeHub() as hub:
        yield hub


@pytest.fixture(scope="module")
def server_for(comfyui_path, tmp_path_factory, hub):
    with ExitStack() as servers:

        @cache
        def start(front_end):
            base = tmp_path_factory.mktemp("comfyui")
            return servers.enter_context(ComfyUI(base, FRONT_ENDS[front_end], hub.environment, editor=True))

        yield start


@pytest.fixture
def editor(request, server_for):
    """Its parameter is the front end, and "classic" or "nodes2"."""
    front_end, canvas = request.param.split("-")
    put_model(comfyui := server_for(front_end))
    comfyui.request("/free", {"free_memory": True})  # or a test would get another's results
    with open_editor(comfyui, 1700, 900, nodes_2=canvas == "nodes2") as opened:
        faults = []
        opened.page.on("pageerror", faults.append)
        yield opened
        assert [fault.stack for fault in faults if f"/extensions/{comfyui.plugin_name}/" in fault.stack] == []
