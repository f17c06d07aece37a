import pytest

from quickdit.engine.hub.source import from_catalog, from_fields

REVISION, PIN = "ab" * 20, "cd" * 32
CLEAN = {"repo": "some-one/Model.1", "file": "sub/a b.safetensors", "revision": REVISION, "sha256": PIN}
LINK = f"huggingface.co/some-one/Model.1/resolve/{REVISION}/sub/a%20b.safetensors"


@pytest.mark.parametrize(
    "typed",
    [
        {"repo": " some-one/Model.1/ ", "revision": f"{REVISION.upper()}\n", "sha256": f"SHA256:{PIN.upper()}"},
        {"file": '"sub\\a b.safetensors"'},
        {"file": "./sub/a b.safetensors"},
        {"repo": "https://huggingface.co/some-one/Model.1"},
        {"repo": "https://hf.co/some-one/Model.1/tree/main"},
        {"repo": f"https://huggingface.co/some-one/Model.1/tree/{REVISION}/sub", "revision": ""},
        {"repo": f"https://{LINK}?download=true", "file": "", "revision": ""},
        {"repo": "", "file": LINK.replace("resolve", "blob")},
        {"file": "https://" + LINK.replace(REVISION, "main")},
    ],
)
def test_fields_however_they_are_typed(typed):
    download = from_fields(**CLEAN | typed)
    assert download == from_fields(**CLEAN)
    assert download.target == "diffusion_models/some-one/Model.1/cdcdcdcdcdcd/sub/a b.safetensors"


@pytest.mark.parametrize(
    "field, values, message",
    [
        ("repo", ["", "../x", "a/..", "a/b/c", "C:/x", "a/nul", "a/b.", "hf_" + "x" * 34], "repo must be"),
        ("repo", ["https://example.com/a/b", "https://huggingface.co.example.com/a/b", "file:///a/b"], "a link must"),
        ("file", ["", "../a.safetensors", "..\\a.safetensors", "/a.safetensors", "C:a.safetensors"], "inside the repo"),
        (
            "file",
            ["a/.. /b.safetensors", "CON.safetensors", "a\0.safetensors", "a.py:b.safetensors"],
            "inside the repo",
        ),
        ("file", [LINK.replace("sub", "%2e%2e")], "inside the repo"),
        ("file", ["model.ckpt", "model.safetensors.bin", "setup.py", "model.gguf.pt"], "only safetensors"),
        ("file", [LINK.replace("some-one", "other")], "names another repo"),
        ("revision", ["", "main", REVISION[:7], "../" + REVISION], "40 hexadecimal digits"),
        ("sha256", [""], "needs its sha256"),
    ],
)
def test_what_could_leave_the_model_folders_or_float_is_refused(field, values, message):
    for value in values:
        with pytest.raises(ValueError, match=message):
            from_fields(**CLEAN | {field: value})


def test_only_the_published_bytes_get_the_published_place():
    entry = from_catalog(" Qwen_Image_2.1_BF16.safetensors")
    assert entry.target == "diffusion_models/qwen_image_2.1_bf16.safetensors"
    assert from_fields("a/mirror", "qwen_image_2.1_bf16.safetensors", REVISION, entry.sha256).target == entry.target
    assert from_fields(entry.repo, entry.file, entry.revision, PIN).target != entry.target
    with pytest.raises(ValueError, match=f"has the SHA-256 {entry.sha256}, not {PIN}"):
        from_catalog("qwen_image_2.1_bf16", PIN)
