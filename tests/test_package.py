import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from quickdit import cli, engine, kernels
from quickdit.pipeline import extras

tomllib = pytest.importorskip("tomllib")  # Python 3.11 and newer

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
LAYERS = ["kernels", "engine", "demo", "pipeline", "commands", "nodes"]  # each may import those before it
COMFYUI_MODULES = ("comfy", "folder_paths", "server", "nodes")


def test_the_wheel_lists_every_subpackage():
    found = {".".join(path.parent.relative_to(ROOT).parts) for layer in LAYERS for path in (ROOT / layer).rglob("*.py")}
    assert set(PROJECT["tool"]["setuptools"]["packages"]) == {"quickdit", *(f"quickdit.{name}" for name in found)}


def test_the_version_and_the_extras_are_those_of_the_wheel(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"quickdit {PROJECT['project']['version']}\n"
    for extra, packages in extras.EXTRAS.items():
        lines = [f"{name}>={'.'.join(map(str, oldest))}" if oldest else name for name, oldest in packages.items()]
        assert lines == PROJECT["project"]["optional-dependencies"][extra]


def test_requirements_are_the_dependencies_without_torch():
    lines = (ROOT / "requirements.txt").read_text().replace('"', "'").splitlines()
    assert {line for line in lines if not line.startswith("#")} == set(PROJECT["project"]["dependencies"]) - {"torch"}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_go_one_way(layer):
    for path in (ROOT / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level == len(path.relative_to(ROOT).parts):
                imported = (node.module or node.names[0].name).split(".")[0]
                assert imported in ["__version__", *LAYERS[: LAYERS.index(layer)]], path
            elif isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                forbidden = ("quickdit", *(() if layer == "nodes" else COMFYUI_MODULES))
                is_peer = path.parent.name == "benchmark"  # it races comfy-kitchen, a library that needs no ComfyUI
                assert not any(x.startswith(forbidden) and not (is_peer and "comfy_kitchen" in x) for x in names), path


def test_only_the_promised_names_are_exported_and_the_manual_has_each():
    mxfp8 = {"MXFP8Tensor", "ensure_mxfp8_scale_dtype", "mxfp8_gemm", "validate_mxfp8_tensor"}
    manual = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
    for package, promised in [(engine, {"load"}), (kernels, mxfp8 | {"attention_workspace", "quantized_attention"})]:
        reachable = {name for name, value in vars(package).items() if callable(value)}
        shown = ", ".join(re.findall(f"from {package.__name__} import (.*)", manual)).split(", ")
        assert set(package.__all__) == reachable == set(shown) == promised


def test_nothing_else_is_public(checkpoint):
    exporters = [path for layer in [*LAYERS, "bench"] for path in (ROOT / layer).rglob("*.py")] + [*ROOT.glob("*.py")]
    exporters = [path for path in exporters if re.search(r"^__all__(?!.* = \[\]$)", path.read_text("utf-8"), re.M)]
    assert set(exporters) == {
        ROOT / "engine" / "__init__.py",
        ROOT / "kernels" / "__init__.py",
        ROOT / "pipeline" / "__init__.py",
    }
    model = engine.load(checkpoint, "exact", device="cpu")
    prefix = model.prefill(torch.ones(1, 2, 48), (2, 3))
    assert [name for name in dir(model) + dir(prefix) if not name.startswith("_")] == ["prefill", "step"]


def test_the_root_imports_nothing_heavy_and_the_engine_needs_no_triton(elsewhere, checkpoint):
    script = f"""
import sys, quickdit
assert "torch" not in sys.modules
sys.modules["triton"] = None
import torch
from quickdit.engine import load
model = load({str(checkpoint)!r})
print(model.step(model.prefill(torch.ones(1, 2, 48), (2, 3)), torch.ones(1, 64, 2, 3), 1).shape, model)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True, **elsewhere)
    assert "[1, 64, 2, 3]" in output
    assert ("fused kernels" if torch.cuda.is_available() else "PyTorch operations") in output


def test_every_message_in_the_troubleshooting_page_is_one_that_the_product_gives():
    source = " ".join(path.read_text(encoding="utf-8") for layer in LAYERS for path in (ROOT / layer).rglob("*.py"))
    rows = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8"), re.M)
    assert len(rows) > 10
    assert [message for row in rows for message in re.findall("`(.*?)`", row) if message not in source] == []
