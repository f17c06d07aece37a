import os
import shutil
import sys

import pytest

from quickdit.engine import load
from quickdit.engine.files.model_files import find_files
from quickdit.engine.hub import catalog, hashes
from quickdit.engine.hub.pins import check_pin, parse_pin
from quickdit.engine.qwen_image21.loading import open_denoiser
from quickdit.kernels.common import disk_cache
from quickdit.tests.support.fake_hub import sha256

ABC = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"  # FIPS 180-2's example
LINE = f"a b.safetensors is not in QuickDiT's catalog. SHA-256 to pin: {ABC}"  # as the loader shows it


def hashed(path, **options):
    """The hash, and whether the file was read for it."""
    reports = []
    return hashes.sha256_of(path, lambda *report: reports.append(report), **options), bool(reports)


@pytest.mark.parametrize(
    "typed",
    [
        ABC,
        f" SHA256: {ABC.upper()}\r\n",
        f"sha256:{ABC}",
        f'"{ABC}"',
        f"{ABC}  a b.safetensors\n",
        f"\ufeff{ABC}\xa0",
        LINE,
        f"{LINE.replace(' to pin', ', as pinned')}\r\n",
        f"{'0' * 64} is a file. SHA-256 to pin: {ABC}",
        f"A warning. {LINE} KSampler: a fact.",
    ],
)
def test_a_pin_however_it_is_typed(typed):
    assert parse_pin(typed) == ABC


@pytest.mark.parametrize(
    "typed",
    [
        ABC[:-1],
        ABC + "0",
        f"{ABC}\n{ABC}",
        "hf_" + "x" * 34,
        "sha256:",
        LINE + "0",
        f"{LINE}\n{LINE}",
        f"its SHA-256 is {ABC}, not {ABC[::-1]}.",
    ],
)
def test_what_is_no_pin_is_refused_and_not_repeated(typed):
    with pytest.raises(ValueError, match="64 hexadecimal digits") as error:
        parse_pin(typed)
    assert typed not in str(error.value)


def test_load_checks_the_pin(checkpoint):
    digest = sha256(checkpoint.read_bytes())
    load(checkpoint, sha256=digest)
    load(checkpoint, sha256="  ")
    with pytest.raises(ValueError, match=f"its SHA-256 is {digest}, not {ABC}"):
        load(checkpoint, sha256=ABC)


def test_a_file_is_hashed_once_unless_asked_afresh(tmp_path):
    (path := tmp_path / "file").write_bytes(b"abc")
    (link := tmp_path / "link").symlink_to(path)
    assert [hashed(path), hashed(path), hashed(link)] == [(ABC, True), (ABC, False), (ABC, False)]
    assert hashed(path, fresh=True) == (ABC, True)
    disk_cache._path("hashes", str(path)).write_text("torn")
    assert hashed(path) == (ABC, True)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows reports no change time")
def test_a_change_at_the_same_size_and_modification_time_is_seen(tmp_path):
    path = tmp_path / "file"
    for number in range(10):
        path.write_bytes(content := bytes([number]))
        os.utime(path, ns=(0, 0))
        assert hashed(path) == (sha256(content), True)


def test_a_file_that_changes_while_it_is_hashed_or_before_it_is_read_is_refused(checkpoint, tmp_path):
    files = find_files(shutil.copy(checkpoint, tmp_path / "model.safetensors"))
    denoiser = open_denoiser(files)
    with pytest.raises(ValueError, match="changed while it was being hashed"):
        check_pin(files, None, lambda *_: files.weights[0].touch())
    with pytest.raises(ValueError, match="changed on disk after it was checked"):
        denoiser.weights.complete(denoiser.ops)


def test_a_cache_that_cannot_be_written_costs_only_a_warning(tmp_path, monkeypatch, caplog):
    (path := tmp_path / "file").write_bytes(b"abc")
    monkeypatch.setattr(disk_cache, "_path", lambda *_: path / "below a file")
    assert hashed(path) == (ABC, True)
    assert "cannot save its hashes" in caplog.text


def test_catalog_names_keep_their_bytes():
    """Workflows store these names."""
    promised = {
        "qwen_image_2.1_bf16": "89f4158d066cc339",
        "qwen_image_2.1_int8_convrot": "cb74113cb03faecd",
        "qwen_image_2.1_turbo_bf16": "8b74237a7f505773",
        "qwen_image_2.1_turbo_int8_convrot": "8144a0182964aa84",
        "qwen-image-2.1-diffusers": "357b36c9bdb413e3",  # by sha256sum, from its files' hashes
    }
    assert {name: catalog.downloads()[name].sha256[:16] for name in promised} == promised


def test_the_catalog_names_shards_old_uploads_and_what_cannot_be_read():
    def shards(repo):
        return [k.sha256 for k in catalog.known_files() if k.repo == repo and k.path.endswith(".safetensors")]

    base, turbo = shards("Qwen/Qwen-Image-2.1"), shards("Qwen/Qwen-Image-2.1-Turbo")
    assert str(catalog.identify(turbo)) == "Qwen/Qwen-Image-2.1-Turbo/transformer at d65dbc9a"
    assert catalog.identify([base[0], turbo[1]]) is None
    assert "newer upload" in str(catalog.identify(["4ab3fd2516ac19231e76236ad78ac3d8d3b75e9dfedeca5a258d8c1ab60e9788"]))
    assert "not published" in str(
        catalog.identify(["781356c78f7d40d3f9787e34eee5bba9c43cd20b4435f8de1090d7f6cfb97bc6"])
    )
