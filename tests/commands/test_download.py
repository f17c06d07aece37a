import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from functools import partial

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save

from quickdit.cli import main
from quickdit.engine.hub import catalog
from quickdit.engine.hub.atomic_write import sole_writer
from quickdit.tests.support.fake_hub import REPO, REVISION, FakeHub, aim_at, folder_pin, sha256, write_catalog
from quickdit.tests.support.gguf_files import write_gguf

NAME = "model.safetensors"
# Half of it is more than one of the library's chunks.
CONTENT = save({"a": torch.arange(6_000_000, dtype=torch.int32)})


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with FakeHub() as hub:
        hub.files[NAME] = CONTENT
        aim_at(hub.url, monkeypatch)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", hub.environment["HF_TOKEN"])
        yield hub


@pytest.fixture
def target(tmp_path):
    return tmp_path / "models" / "diffusion_models" / REPO / sha256(CONTENT)[:12] / NAME


def command(repo=REPO, file=NAME, revision=REVISION, pin=None):
    return ["download", repo, file, "--revision", revision, "--sha256", pin or sha256(CONTENT)]


def files_in(folder):
    return sorted(path.name for path in folder.rglob("*") if path.is_file())


def test_a_download_shows_progress_and_is_then_used_with_no_request(hub, target, capsys):
    assert main(command()) == 0
    assert target.read_bytes() == CONTENT
    assert files_in(target.parent) == [NAME]
    assert {request[3] for request in hub.requests} == {"Bearer hf_notarealtoken"}
    printed = capsys.readouterr()
    assert "100%" in printed.err
    assert "hf_notarealtoken" not in printed.out + printed.err
    hub.reset()
    assert main(command()) == 0
    assert (hub.requests, capsys.readouterr().err) == ([], "")  # nor is it hashed again


def test_a_catalog_entry_goes_to_its_own_folder_and_names_its_licence(hub, tmp_path, monkeypatch, capsys):
    hub.files = {"vae/small.safetensors": CONTENT}
    monkeypatch.setattr(catalog, "DATA", write_catalog(tmp_path / "catalog.json", hub.files))
    monkeypatch.setattr(catalog, "_data", catalog._data.__wrapped__)
    assert main(["download", "small", "--models", "elsewhere"]) == 0
    assert (tmp_path / "elsewhere/vae/small.safetensors").read_bytes() == CONTENT
    assert "Test License" in capsys.readouterr().err
    assert main(["download", "--list"]) == 0
    assert sha256(CONTENT) in capsys.readouterr().out


def test_a_dropped_connection_is_resumed(hub, target):
    hub.fault = "cut"
    assert main(command()) == 0
    assert target.read_bytes() == CONTENT
    assert hub.requests[-1][2].startswith("bytes=1")


@pytest.mark.parametrize("afterwards", [None, "no ranges"])
def test_a_killed_download_leaves_nothing_finished_and_resumes(hub, target, elsewhere, afterwards, caplog):
    hub.fault = "stall"
    arguments = [sys.executable, "-m", "quickdit.cli", *command(), "--models", target.parents[4]]
    with subprocess.Popen(arguments, cwd=elsewhere["cwd"], env=elsewhere["env"] | hub.environment) as process:
        try:
            assert hub.stalled.wait(120)
            (partial,) = target.parent.glob("*.part")
            while not partial.stat().st_size and process.poll() is None:
                time.sleep(0.05)
        finally:
            process.kill()
    assert not list(target.parents[4].rglob("*.safetensors"))
    kept, hub.fault = partial.stat().st_size, afterwards
    assert main(command()) == 0
    assert hub.requests[-1][2] == f"bytes={kept}-"
    assert target.read_bytes() == CONTENT
    assert files_in(target.parent) == [NAME]
    assert ("starts this one again" in caplog.text) == (afterwards == "no ranges")


def test_ctrl_c_ends_a_stalled_download_and_leaves_no_empty_folder(hub, tmp_path, elsewhere):
    hub.silent = ["GET"]
    arguments = [sys.executable, "-m", "quickdit.cli", *command(), "--models", tmp_path / "models"]
    options = {"cwd": elsewhere["cwd"], "env": elsewhere["env"] | hub.environment, "stderr": subprocess.PIPE}
    restore_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background shell ignores it
    with subprocess.Popen(arguments, **options, preexec_fn=restore_ctrl_c) as process:
        assert hub.stalled.wait(120)
        process.send_signal(signal.SIGINT)
        assert b"it resumes where it stopped" in process.communicate()[1]
    assert (process.returncode, list(tmp_path.iterdir())) == (130, [])
    assert [request[0] for request in hub.requests] == ["HEAD", "GET"]  # a timeout would have brought another


@pytest.mark.parametrize("kept", [1, 100, len(CONTENT) - 1, len(CONTENT)])
@pytest.mark.parametrize("fault", [None, "no ranges"])
def test_a_part_of_any_length_is_resumed_or_started_again(hub, target, kept, fault):
    target.parent.mkdir(parents=True)
    target.with_name(f"{NAME}.{sha256(CONTENT)[:12]}.part").write_bytes(CONTENT[:kept])
    hub.fault = fault
    assert main(command()) == 0
    assert target.read_bytes() == CONTENT
    assert [request[0] for request in hub.requests] == ["HEAD"] + ["GET"] * (kept < len(CONTENT))


LOGIN = b"\n<!DOCTYPE html><html><head><title>Guest Wi-Fi &amp; login</title></head><body>Log in</body></html>"


@pytest.mark.parametrize("kept", [0, 100_000])
@pytest.mark.parametrize(
    "methods, headers, message",
    [
        (["GET"], {}, "the web page 'Guest Wi-Fi & login' in place of model.safetensors"),
        (["HEAD", "GET"], {"Content-Length": len(LOGIN), "ETag": f'"{sha256(LOGIN)}"'}, "'Guest Wi-Fi & login'"),
        (["HEAD", "GET"], {}, "login page"),
    ],
)
def test_a_login_page_is_named_and_the_part_is_kept_to_resume(hub, target, capsys, kept, methods, headers, message):
    target.parent.mkdir(parents=True)
    if kept:
        target.with_name(f"{NAME}.{sha256(CONTENT)[:12]}.part").write_bytes(CONTENT[:kept])
    hub.page = methods, LOGIN, headers
    assert main(command()) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert [path.read_bytes() for path in target.parent.glob("*")] == [CONTENT[:kept]] * bool(kept)
    hub.page = None
    assert main(command()) == 0
    assert hub.requests[-1][2] == (f"bytes={kept}-" if kept else None)


@pytest.mark.parametrize("answer", [b"Please log in", b""])
def test_an_answer_that_is_no_html_does_not_replace_the_part_either(hub, target, answer):
    target.parent.mkdir(parents=True)
    (partial := target.with_name(f"{NAME}.{sha256(CONTENT)[:12]}.part")).write_bytes(CONTENT[:1000])
    hub.page = ["GET"], answer, {"Content-Length": len(answer)}
    assert main(command()) == 1
    assert partial.read_bytes() == CONTENT[:1000]


def test_a_part_that_is_too_long_is_started_again(hub, target):
    target.parent.mkdir(parents=True)
    target.with_name(f"{NAME}.{sha256(CONTENT)[:12]}.part").write_bytes(CONTENT + b"more")
    assert main(command()) == 0
    assert target.read_bytes() == CONTENT


@pytest.mark.parametrize(
    "change, fields, message",
    [
        ({"fault": "flip"}, {}, "Nothing of it was kept"),
        ({"fault": "overlong"}, {}, "more than it announced"),
        ({}, {"pin": "0" * 64}, f"SHA-256 {sha256(CONTENT)}, not {'0' * 64}"),
        ({"files": {NAME: b"\x80\x02pickle"}}, {"pin": sha256(b"\x80\x02pickle")}, "is a pickle"),
        ({"refusal": (401, "GatedRepo")}, {}, f"Accept its licence at https://huggingface.co/{REPO}"),
        ({"refusal": (500, "")}, {}, "answered 500"),
        ({}, {"repo": "no/such"}, "there is no repo no/such"),
        ({}, {"revision": "0" * 40}, "has no revision"),
        ({}, {"file": "other.safetensors"}, "has no other.safetensors"),
    ],
)
def test_a_fault_is_named_and_leaves_nothing(hub, tmp_path, capsys, change, fields, message):
    vars(hub).update(change)
    assert main(command(**fields)) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert list(tmp_path.iterdir()) == []


def test_an_unreachable_hub_and_offline_mode_say_what_to_do(hub, monkeypatch, capsys):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        aim_at(f"http://127.0.0.1:{deaf.getsockname()[1]}", monkeypatch)
        assert main(command()) == 1
    assert "Check your connection" in capsys.readouterr().err
    aim_at(hub.url, monkeypatch)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert main(command()) == 1
    assert "HF_HUB_OFFLINE is set" in capsys.readouterr().err


def test_a_full_disk_or_a_wrong_pin_is_found_before_any_byte_is_fetched(hub, monkeypatch, capsys):
    assert main(command(pin="0" * 64)) == 1
    usage = shutil.disk_usage(".")._replace(free=len(CONTENT))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert main(command()) == 1
    assert "has 0.02 GB free, and this needs 0.09 GB" in capsys.readouterr().err
    assert {request[0] for request in hub.requests} == {"HEAD"}


def test_another_file_or_another_writer_is_left_alone(hub, target, capsys):
    target.parent.mkdir(parents=True)
    with sole_writer(target):
        assert main(command()) == 1
    assert "another process is writing" in capsys.readouterr().err
    target.write_bytes(b"mine")
    assert main(command()) == 1
    assert "never overwrites" in capsys.readouterr().err
    assert (target.read_bytes(), hub.requests) == (b"mine", [])


def test_a_sharded_model_comes_whole_under_its_one_pin(hub, sharded, target, capsys):
    hub.files = {f"transformer/{path.name}": path.read_bytes() for path in sharded.iterdir()}
    shard, pin = min(name for name in hub.files if name.endswith(".safetensors")), folder_pin(sharded)
    root = target.parent.with_name(pin[:12])
    assert main(command(file=shard, pin=sha256(hub.files[shard]))) == 1
    assert f"the SHA-256 {pin}" in capsys.readouterr().err
    assert all(name.endswith(".json") for method, name, *_ in hub.requests if method == "GET")
    assert files_in(root.parent) == []
    assert main(command(file=shard, pin=pin)) == 0
    assert folder_pin(root / "transformer") == pin

    (root / shard).unlink()
    hub.requests.clear()
    assert main(command(file=shard, pin=pin)) == 0
    assert {request[1] for request in hub.requests} == {shard}

    (root / shard).unlink()
    (config := root / "transformer" / "config.json").write_text("{}")
    assert main(command(file=shard, pin=pin)) == 1
    assert "never overwrites" in capsys.readouterr().err
    assert config.read_text() == "{}"


def test_a_downloaded_index_cannot_reach_outside_its_folder(hub, tmp_path, capsys):
    hub.files = {"m.safetensors.index.json": b'{"weight_map": {"a": "../../x.safetensors"}}', "config.json": b"{}"}
    assert main(command(file="m.safetensors.index.json")) == 1
    assert "not a safetensors file in the same folder" in capsys.readouterr().err
    assert files_in(tmp_path) == []


@pytest.mark.slow
@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="needs Hugging Face")
def test_a_real_download(tmp_path, capsys):
    pin = "248dfc3911869ec493c76e65bf2fcf7f615828b0254c12b473182f0f81d3a707"  # as the hub lists it
    link = (
        "https://huggingface.co/openai-community/gpt2/blob/607a30d783dfa663caf39e06633721c8d4cfcd7e/model.safetensors"
    )
    status = main(["download", link, "--sha256", pin, "--models", str(tmp_path)])
    if "cannot reach Hugging Face" in (errors := capsys.readouterr().err):
        pytest.skip("Hugging Face cannot be reached")
    assert status == 0, errors
    path = tmp_path / "diffusion_models/openai-community/gpt2" / pin[:12] / NAME
    assert sha256(path.read_bytes()) == pin
    path.unlink()  # 548 MB


def test_a_gguf_file_resumes_past_a_login_answer_and_a_cut_one_is_not_kept(hub, tmp_path, capsys):
    write_gguf(tmp_path / "a.gguf", {"a": torch.randn(64, 256)})
    hub.files = {"a.gguf": (content := (tmp_path / "a.gguf").read_bytes()), "cut.gguf": content[:-100]}
    (folder := tmp_path / "models" / "diffusion_models" / REPO / sha256(content)[:12]).mkdir(parents=True)
    (folder / f"a.gguf.{folder.name}.part").write_bytes(content[:1000])
    link = ["download", f"https://huggingface.co/{REPO}/blob/{REVISION}/a.gguf", "--sha256", sha256(content)]
    hub.page = ["GET"], b"Please log in", {"Content-Length": 13}
    assert main(link) == 1
    hub.page = None
    assert main(link) == 0
    assert hub.requests[-1][2] == "bytes=1000-" and (folder / "a.gguf").read_bytes() == content
    assert main(command(file="cut.gguf", pin=sha256(content[:-100]))) == 1
    assert "cut.gguf is a GGUF file that is cut short" in capsys.readouterr().err
    assert files_in(tmp_path / "models") == ["a.gguf"]
