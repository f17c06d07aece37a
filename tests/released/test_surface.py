"""What was written against a release keeps working: the surface may grow, and nothing in it may go or change.

`surface.json` is what the readers below gave for each release. It maps each thing to its parts, and each part to its
facts. A release adds to it. Never edit it to make a test pass.
"""

import argparse
import contextlib
import inspect
import json
import math
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest
import torch

from quickdit import cli, engine, kernels, pipeline
from quickdit.demo import MODEL_PATH

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_bytes())
BOUNDS = [-1, 0, 1, 16, 80, 999, 1000, 999_999, 2**30, 2**64 - 1, 2**64]  # argparse shows a range only by refusing
# The one default that has changed. A saved 8192 still means 8192, and 0 takes the value from the GPU's table.
RELEASED["nodes"]["QuickDiTAttention"]["min_tokens"]["default"] = 0
# Facts that may change in one direction, where None is absent. Every other fact must stay as it is.
MAY_WIDEN = {
    "required": lambda old, new: old or not new,
    "takes": lambda old, new: new == old or (old, new) == (1, "?"),
    "min": lambda old, new: new is None or (old is not None and new <= old),
    "max": lambda old, new: new is None or (old is not None and new >= old),
    "choices": lambda old, new: new is None or (old is not None and set(new) >= set(old)),
    "excludes": lambda old, new: set(new or ()) <= set(old or ()),
}


def breaks(released, today):
    """Between two versions of a thing's parts."""
    found = [f"{name} is new and required" for name in today.keys() - released.keys() if today[name].get("required")]
    for name, old in released.items():
        if (new := today.get(name)) is None:
            found.append(f"{name} is gone")
            continue
        new = new | {"excludes": [other for other in new.get("excludes", ()) if other in released]}
        for fact in sorted({*old, *MAY_WIDEN}):
            was, now = old.get(fact), new.get(fact)
            if not (MAY_WIDEN[fact](was, now) if fact in MAY_WIDEN else fact in new and was == now):
                found.append(f"{name}: {fact} was {was!r}, and is {new.get(fact, 'absent')!r}")
    return found


def assert_kept(kind, today):
    found = []
    for name, parts in RELEASED[kind].items():
        found += [f"{name}: {x}" for x in (breaks(parts, today[name]) if name in today else ["it is gone"])]
    assert not found, "\n".join(found)


def node_parts(info):
    """A saved workflow holds widgets' values and outputs' links by position."""
    parts = {}
    for group in ("required", "optional"):
        for name in info["input_order"].get(group, []):
            kind, options = [*info["input"][group][name], {}][:2]
            facts = {"at": len(parts), "type": kind} | ({"required": True} if group == "required" else {})
            facts |= {key: options[key] for key in ("default", "min", "max") if key in options}
            # The editor puts a widget of its own after such an input, or gives it none.
            facts["type"] += "".join(f" {key}" for key in ("control_after_generate", "forceInput") if options.get(key))
            parts[name] = facts | ({"choices": options["options"]} if "options" in options else {})
    outputs = zip(info["output_name"], info["output"], info["output_is_list"], strict=True)
    for at, (name, kind, is_list) in enumerate(outputs):
        parts[f"-> {name}"] = {"at": at, "type": f"list of {kind}" if is_list else kind}
    return parts | ({"runs alone": {}} if info["output_node"] else {})


def nodes(object_info):
    return {name: node_parts(info) for name, info in object_info.items() if name.startswith("QuickDiT")}


def parser_of(main):
    stop = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with stop as parse, pytest.raises(SystemExit):
        main([])
    return parse.call_args.args[0]


def argument_facts(action):
    facts = {"required": True} if action.required else {"default": action.default}
    if isinstance(action.default, Path):
        facts["default"] = action.default.name  # the rest depends on where the clone is
    elif isinstance(action.default, tuple):
        facts["default"] = list(action.default)  # as JSON has it
    facts["takes"] = action.nargs or int(action.nargs is None)
    if action.choices:
        return facts | {"choices": list(action.choices)}
    taken = []
    for bound in BOUNDS:
        with contextlib.suppress(ValueError, argparse.ArgumentTypeError):
            (action.type or str)(str(bound))
            taken.append(bound)
    limits = {"min": min(taken, default=math.inf), "max": max(taken, default=-math.inf)}
    return facts | {name: limit for name, limit in limits.items() if limit not in (BOUNDS[0], BOUNDS[-1])}


def commands(parser):
    def names(action):  # a positional's name is in no command line
        return action.option_strings or [f"positional {parser._get_positional_actions().index(action) + 1}"]

    found = {parser.prog: {}}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                found |= commands(command)
        elif action.dest != "help":
            groups = [x._group_actions for x in parser._mutually_exclusive_groups if action in x._group_actions]
            others = [names(other)[-1] for group in groups for other in group if other is not action]
            facts = argument_facts(action) | ({"excludes": others} if others else {})
            found[parser.prog] |= dict.fromkeys(names(action), facts)
    return found


def keys_of(value, path=""):
    """With the type of each. Of a list's rows, only what all of them have."""
    if isinstance(value, dict):
        return {key: facts for name, x in value.items() for key, facts in keys_of(x, f"{path}.{name}").items()}
    if isinstance(value, list) and value:
        first, *others = (keys_of(row, f"{path}[]") for row in value)
        return {key: facts for key, facts in first.items() if all(key in row for row in others)}
    return {path: {"type": "number" if type(value) in (int, float) else type(value).__name__}}


def downloads(listing):
    entries = re.findall(r"^(\S+)\n.*?\b([0-9a-f]{64})\b", listing, re.M | re.S)
    return {"catalog": {name: {"sha256": sha256} for name, sha256 in entries}}


def parameters(function):
    parts = {}
    for at, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        facts = {"at": at} if parameter.kind <= parameter.VAR_POSITIONAL else {}
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            facts["by name"] = True
        if parameter.default is not parameter.empty:
            facts["default"] = repr(parameter.default)
        elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            facts["required"] = True
        parts[name] = facts
    return parts


def python_names():
    """What docs/python.md exports, and the objects that those return."""
    found = {
        f"{package.__name__}.{name}": parameters(getattr(package, name))
        for package in (engine, kernels, pipeline)
        for name in package.__all__
    }
    workspace = kernels.attention_workspace(1, 1, 1, 1, 64)
    objects = {
        "model": engine.load(MODEL_PATH, "exact", device="cpu"),
        "MXFP8Tensor": kernels.MXFP8Tensor.from_bf16(torch.ones(1, 32)),
        "workspace": workspace,
        "region": workspace.regions[0],
    }
    for owner, value in objects.items():
        members = {x: getattr(value, x) for x in dir(value) if not x.startswith("_") and not hasattr(tuple, x)}
        found[owner] = {name: {"callable": callable(member)} for name, member in members.items()}
        found |= {f"{owner}.{name}": parameters(member) for name, member in members.items() if callable(member)}
    return found


def test_nodes(object_info):
    assert_kept("nodes", nodes(object_info))


def test_commands():
    assert_kept("commands", commands(parser_of(cli.main)))


def test_the_compare_script():
    from quickdit.bench import compare  # what scripts/compare.py runs

    assert_kept("scripts", commands(parser_of(compare.main)))


@pytest.fixture(scope="module")
def outputs(elsewhere):
    """Only keys matter, so `--bench` is cut short: its clock leaps, and it has no peer and one thread."""
    script = """
import itertools, sys, time, torch
from quickdit.cli import main
torch.set_num_threads(1)
time.perf_counter, sys.modules["comfy_kitchen"] = itertools.count(0.0).__next__, None
for line in sys.argv[1:]:
    assert main(line.split()) == 0
    print(end=chr(0))
"""
    texts = subprocess.check_output([sys.executable, "-c", script, *RELEASED["json"]], text=True, **elsewhere)
    return {line: keys_of(json.loads(text)) for line, text in zip(RELEASED["json"], texts.split("\0"), strict=False)}


def test_json_outputs(outputs):
    assert_kept("json", outputs)


@pytest.mark.parametrize(
    "package", ["quickdit", "triton", "triton-windows", "cuda-bindings", "comfy-kitchen", "safetensors", "gguf"]
)
def test_doctors_json_has_the_version_of_a_package(package, outputs):
    """These keys are not in surface.json, since each is there only if its package is."""
    if not list(metadata.distributions(name=package)):
        pytest.skip(f"{package} is not installed")
    assert any(f".machine.{package}" in keys for keys in outputs.values())


def test_a_downloads_name_means_the_same_bytes(capsys):
    assert cli.main(["download", "--list"]) == 0
    assert_kept("downloads", downloads(capsys.readouterr().out))


def test_python():
    assert_kept("python", python_names())


OLD = {"at": 0, "default": 1, "min": 1, "max": 2, "choices": [1, 2]}


@pytest.mark.parametrize(
    "change", [{"at": 1}, {"default": 2}, {"min": 2}, {"max": 1}, {"choices": [1, 3]}, {"required": True}], ids=str
)
def test_a_changed_part_is_a_break(change):
    assert len(breaks({"a": OLD}, {"a": OLD | change})) == 1


def test_a_part_may_be_widened_or_added_but_not_removed_or_demanded():
    assert not breaks({"a": OLD}, {"a": OLD | {"min": 0, "max": 3, "choices": [0, 1, 2]}, "b": {"at": 1}})
    assert breaks({"a": OLD}, {"b": {"required": True}}) == ["b is new and required", "a is gone"]
