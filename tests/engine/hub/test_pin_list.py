import hashlib
import random
import subprocess

import pytest

from quickdit.engine.hub import hashes
from quickdit.engine.hub.pin_list import LONGEST_TEXT, PinList, as_text
from quickdit.kernels.common import disk_cache
from quickdit.tests.support.programs import needed

A, B = "ab" * 32, "cd" * 32
NAME = "text_encoders/Qwen/caf\u00e9 v2.safetensors"


def hashes_of(text, name=NAME):
    return {pin.sha256 for pin in PinList(text).of(name)}


@pytest.mark.parametrize(
    "text",
    [
        f"{A}  {NAME}",
        f"{A}  {NAME}\r\n{B}  vae/other.safetensors\r\n",
        f"{B}  vae/other.safetensors\r{A}  {NAME}\r",
        f"\ufeff# the text encoder\n\n  {A}\t{NAME}  \n\n",
        f"{A}  {NAME}".upper(),
        f"{A}  {NAME}".replace("/", "\\"),
        f"\\{A}  {NAME}".replace("/", "\\\\"),
        f"{A}  {NAME}".replace("\u00e9", "e\u0301"),
        f"{A}\u00a0 {NAME}",
        f'{A} "{NAME}"',
        f"{A}  ./{NAME}",
        f"{A}  models/{NAME}",
        f"{A}  C:\\ComfyUI\\models\\{NAME}",
        f"{A}  {NAME}".replace("text_encoders", "clip"),
        f"{A}  {NAME.rpartition('/')[2]}",
        f"{A}  {NAME}\n{A.upper()}  {NAME}",
    ],
)
def test_a_line_as_people_type_it(text):
    assert hashes_of(text) == {A}


@pytest.mark.parametrize("options", [[], ["--binary"], ["--tag"]])
def test_what_sha256sum_prints_is_read_and_what_we_write_passes_its_check(options, tmp_path):
    (tmp_path / NAME).parent.mkdir(parents=True)
    (tmp_path / NAME).write_bytes(b"weights")
    digest, run = hashlib.sha256(b"weights").hexdigest(), {"cwd": tmp_path, "encoding": "utf-8"}
    assert hashes_of(subprocess.check_output([needed("sha256sum"), *options, NAME], **run)) == {digest}
    assert subprocess.run(["sha256sum", "--check", "--strict"], input=as_text({NAME: digest}), **run).returncode == 0


def test_any_list_is_read_back():
    chance = random.Random(0)
    for _ in range(200):
        names = {f"loras/{''.join(chance.choices('aA é#(=)*', k=4))}.pt" for _ in range(8)}
        digests = {name: chance.randbytes(32).hex() for name in names}
        assert {name: hashes_of(as_text(digests), name).pop() for name in names} == digests


def test_a_line_is_not_for_a_namesake_in_another_folder():
    assert hashes_of(f"{A}  loras/vae/x.pt\n{A}  loras/x.pt\n{A}  vae/old/x.pt", "vae/x.pt") == set()


def test_two_hashes_for_a_file_are_refused():
    with pytest.raises(ValueError, match=r"gives vae/x\.pt more than one hash"):
        hashes_of(f"{A}  vae/X.pt\n{B}  VAE/x.pt", "vae/x.pt")


@pytest.mark.parametrize("line", [A, f"{A[1:]}  vae/x.pt", f"{A}0  vae/x.pt", f"vae/x.pt {A}", f"{A}  ..", "hf_secret"])
def test_a_bad_line_is_named_and_not_repeated(line):
    with pytest.raises(ValueError, match=r"^Line 3 of pins is not") as refusal:
        PinList(f"{A}  vae/y.pt\r\n\r\n{line}")
    assert line not in str(refusal.value)


def test_too_long_a_text_is_refused():
    with pytest.raises(ValueError, match="the limit is 200,000"):
        PinList("#" * (LONGEST_TEXT + 1))


def test_a_file_is_hashed_once_even_if_the_disk_cache_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_path", lambda *_: tmp_path / "no such folder" / "entry")
    read, path = [], tmp_path / "x.pt"
    for content in (b"first", b"second"):
        path.write_bytes(content)
        for _ in range(2):
            digests = hashes.sha256_of_each([path], lambda done, _: read.append(done))
            assert digests == {path: hashlib.sha256(content).hexdigest()}
    assert read == [5, 6]
