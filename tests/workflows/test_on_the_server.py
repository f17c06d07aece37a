import re
import urllib.request

import pytest

from quickdit.tests.support import shipped
from quickdit.tests.support.judge import describe


@pytest.fixture(scope="module")
def object_info(editor_server):
    return editor_server.request("/object_info")


def declared(info):
    """name -> (type, options), in the order of the editor's widgets."""
    inputs = {
        name: info["input"][group][name]
        for group in ("required", "optional")
        for name in info["input_order"].get(group, [])
    }
    return {name: (kind, options[0] if options else {}) for name, (kind, *options) in inputs.items()}


def is_widget(kind):
    return isinstance(kind, list) or kind.split(",")[0] in ("INT", "FLOAT", "STRING", "COMBO", "COMFY_DYNAMICCOMBO_V3")


def test_the_template_list_has_the_workflows(editor_server):
    assert sorted(editor_server.request("/workflow_templates")[editor_server.plugin_name]) == shipped.NAMES


@pytest.mark.parametrize("name", shipped.NAMES)
def test_nodes_have_comfyuis_signatures(name, object_info):
    for node, inputs in shipped.nodes(name):
        info = object_info[node["type"]]
        kinds = {name: kind for name, (kind, _) in declared(info).items()}
        widgets = [name for name in shipped.widget_names(node, inputs) if name != shipped.NEWER_INPUT]
        assert widgets == [name for name, kind in kinds.items() if is_widget(kind)], node["type"]
        for socket in node["inputs"]:
            kind = kinds[socket["name"].split(".")[0]]
            assert kind == "COMFY_AUTOGROW_V3" or socket["type"] in kind.split(","), node["type"]
        outputs = [(output["name"], output["type"]) for output in node["outputs"]]
        assert outputs == list(zip(info["output_name"], info["output"], strict=True))


@pytest.mark.parametrize("name", [name for name in shipped.NAMES if name != shipped.DEMO])
def test_the_server_accepts_the_workflow_and_its_pins_refuse_each_empty_model_file(name, editor_server):
    graph = shipped.api_format(name)
    assert editor_server.request("/prompt", {"prompt": graph})["node_errors"] == {}
    result = editor_server.run(graph)
    assert result.failed_node == "pins", result.error
    for model in shipped.models(name):
        assert f"{model['directory']}/{model['name']} is not the pinned file" in result.error
        assert f"The pin is {model['hash']}" in result.error


def test_the_demo_draws_its_prompt(editor_server):
    assert describe(editor_server.run(shipped.api_format(shipped.DEMO)).pictures()[0]) == shipped.DEMO_PICTURE


def test_every_node_has_a_help_page_and_every_input_a_tooltip(editor_server, object_info):
    module = f"custom_nodes.{editor_server.plugin_name}"
    ours = {kind: declared(info) for kind, info in object_info.items() if info["python_module"] == module}
    for kind, inputs in ours.items():
        with urllib.request.urlopen(
            f"{editor_server.url}/extensions/{editor_server.plugin_name}/docs/{kind}.md"
        ) as reply:
            page = reply.read().decode()
        assert set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)) == set(inputs), kind
        assert [name for name, (_, options) in inputs.items() if not options.get("tooltip")] == [], kind
    assert set(ours) == {path.stem for path in (shipped.FOLDER.parent / "web" / "docs").glob("*.md")}
