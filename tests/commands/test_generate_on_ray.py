"""Real Ray clusters, on loopback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from quickdit.pipeline.ray_pool import workers_and_share
from quickdit.pipeline.ray_session import OWN_CLUSTER
from quickdit.pipeline.recipe import Recipe, pinned_file, pinned_pipeline
from quickdit.tests.support.batches import COMMAND, WAIT_SECONDS, contents, wait_for_pictures, write_prompts
from quickdit.tests.support.comfyui import free_port

COUNT = 24
# For every Python process of a test. It stops and notes what would leave the machine, and plants faults in workers.
SITE = """
import os, sys

def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo"):
        address = arguments if event == "socket.getaddrinfo" else arguments[1]
        if isinstance(address, tuple) and address[0] not in (None, "", "localhost", "127.0.0.1", "::1"):
            print(event, address, file=open(os.environ["LEFT_THE_MACHINE"], "a"), flush=True)
            raise PermissionError(address)

sys.addaudithook(watch)
if sys.argv and "default_worker" in " ".join(sys.orig_argv):
    exec(os.environ.get("IN_WORKERS", ""))
"""
DIE_ON_SEED_3 = """
import torch
class Generator(torch.Generator):
    def manual_seed(self, seed):
        return os._exit(1) if seed == 3 else super().manual_seed(seed)
import quickdit.pipeline.worker
torch.Generator = Generator
"""
SEE_NO_MODEL = (
    "import pathlib; old = pathlib.Path.exists; pathlib.Path.exists = lambda x, **k: x.name != {!r} and old(x)"
)


@pytest.fixture(scope="module")
def options(elsewhere, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text(SITE)
    # A clone's folders must not shadow what a worker imports.
    (working := tmp_path_factory.mktemp("clone") / "tqdm").mkdir()
    (working / "__init__.py").write_text("raise ImportError('shadowed')")
    variables = {"PYTHONPATH": f"{site}{os.pathsep}{elsewhere['cwd']}", "LEFT_THE_MACHINE": str(site / "left")}
    variables |= {"PYTHONSAFEPATH": "1", "OMP_WAIT_POLICY": "PASSIVE"}
    yield {"cwd": working.parent, "env": elsewhere["env"] | variables, "text": True}
    assert not (site / "left").exists(), (site / "left").read_text()


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    write_prompts(path := tmp_path_factory.mktemp("prompts") / "prompts.jsonl", COUNT)
    return [*COMMAND, "generate", "--prompts", path, "--steps", "4"]


@pytest.fixture(scope="module")
def without_ray(batch, options, tmp_path_factory):
    subprocess.run([*batch, "-o", folder := tmp_path_factory.mktemp("without")], check=True, **options)
    assert len(contents(folder)) == COUNT
    return contents(folder)


@pytest.fixture
def cluster(options):
    """Its address, its head's process, and the options for a command that joins it."""
    options, port = options | {"env": options["env"] | OWN_CLUSTER}, free_port()
    start = ["start", "--head", "--block", f"--port={port}", "--include-dashboard=false", "--disable-usage-stats"]
    with subprocess.Popen(
        [sys.executable, "-m", "ray.scripts.scripts", *start], stdout=subprocess.PIPE, **options
    ) as head:
        try:
            assert any("--block" in line for line in head.stdout)
            yield f"127.0.0.1:{port}", head, options
        finally:
            for process in [*psutil.Process(head.pid).children(recursive=True), head]:
                process.kill()


def workers_under(process):
    return [x for x in psutil.Process(process.pid).children(recursive=True) if x.name().startswith("ray::_Actor")]


def run(command, options, in_workers=""):
    options = options | {"env": options["env"] | {"IN_WORKERS": in_workers}}
    return subprocess.run(command, capture_output=True, timeout=WAIT_SECONDS, **options)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["local", "address"])
def test_the_bits_are_those_without_ray_although_a_worker_is_killed(
    how, batch, without_ray, options, tmp_path, request
):
    address, head, options = request.getfixturevalue("cluster") if how == "address" else ("local", None, options)
    with subprocess.Popen([*batch, "--ray", address, "--workers", "2", "-o", tmp_path], **options) as process:
        try:
            wait_for_pictures(tmp_path, 4, process)
            workers_under(head or process)[0].kill()
            assert len(list(tmp_path.glob("*.png"))) < COUNT - 2
            assert process.wait(WAIT_SECONDS) == 0
        finally:
            process.kill()
    assert contents(tmp_path) == without_ray


@pytest.mark.slow
def test_a_job_that_kills_every_worker_fails_alone(batch, without_ray, options, tmp_path):
    for name in sorted(without_ray)[6:]:
        (tmp_path / name).write_bytes(without_ray[name])
    result = run([*batch, "--ray", " Local", "-o", tmp_path], options, DIE_ON_SEED_3)
    assert result.returncode == 1 and "00004.png failed: its worker died" in result.stderr, result.stderr
    assert contents(tmp_path) == {name: content for name, content in without_ray.items() if name != "00004.png"}


@pytest.mark.slow
def test_a_pipeline_runs_on_workers_and_one_that_cannot_see_it_says_so(tiny_pipeline, options, tmp_path):
    (tmp_path / "prompts.txt").write_text("a red fox\na grey heron")
    command = [*COMMAND, "generate", "--prompts", tmp_path / "prompts.txt", "--model", tiny_pipeline]
    command += ["--size", "64", "--steps", "2", "-o"]
    for name, more in {"without": [], "with": ["--ray", "local"]}.items():
        assert (result := run([*command, tmp_path / name, *more], options)).returncode == 0, result.stderr
    assert len(contents(tmp_path / "with")) == 2 and contents(tmp_path / "with") == contents(tmp_path / "without")
    result = run([*command, tmp_path / "no", "--ray", "local"], options, SEE_NO_MODEL.format(tiny_pipeline.name))
    assert result.returncode == 1
    assert f"{os.uname().nodename} cannot draw: it cannot see {tiny_pipeline}" in result.stderr.splitlines()[-1]


def test_a_machine_with_other_bytes_at_the_path_says_so(tiny_pipeline, tmp_path):
    folder = Path(shutil.copytree(tiny_pipeline, tmp_path / "copy"))
    recipe = Recipe(pinned_file(folder / "transformer"), "auto", "auto", 1, pinned_pipeline(folder))
    recipe.require_its_files()
    with (folder / "vae" / "config.json").open("a") as file:
        file.write("\n")
    with pytest.raises(ValueError, match="other bytes than the caller's"):
        recipe.require_its_files()


@pytest.mark.parametrize(
    "gpus, workers, expected",
    [
        ([8, 4, 0], None, (12, 1)),
        ([8], 3, (3, 1)),
        ([1], 2, (2, 0.5)),
        ([2], 5, (5, 0.333)),
        ([0, 0], None, (2, 0)),
        ([0], 4, (4, 0)),
    ],
)
def test_a_worker_has_a_gpu_or_an_even_share_of_one(gpus, workers, expected):
    assert workers_and_share(gpus, workers) == expected
