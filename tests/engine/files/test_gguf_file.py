import math
import struct
import sys

import gguf
import numpy as np
import pytest
import torch

from quickdit.engine.files import gguf_file
from quickdit.engine.files.checkpoint import open_checkpoint
from quickdit.engine.files.model_files import find_files
from quickdit.tests.support.bad_files import with_zeros
from quickdit.tests.support.devices import DEVICE
from quickdit.tests.support.gguf_files import Type, as_in_cpp, decoded_by_the_package, write_gguf, write_stored

QUANTIZED = [kind.name for kind in gguf.quants._type_traits if kind is not Type.BF16]
ONES = "F32", np.ones((4, 8), np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def opened(path):
    return open_checkpoint(find_files(path))


def refusal(path):
    with pytest.raises(ValueError, match=path.name) as error, opened(path):
        pass
    return str(error.value)


def any_bytes(kind, *shape):
    """With one bit cleared, so that every scale is finite."""
    byte_shape = gguf.quant_shape_to_byte_shape(shape, Type[kind])
    return kind, np.random.default_rng(0).integers(256, size=byte_shape, dtype=np.uint8) & 0xBF


def rows(checkpoint, layer):
    return torch.cat(list(checkpoint.rows(layer, checkpoint.entries[f"{layer}.weight"].shape, DEVICE, None))).cpu()


@pytest.mark.parametrize("kind", QUANTIZED)
@pytest.mark.parametrize("shape", [(21, 512), (256, 42), (10752,), (2, 5376)], ids=str)
def test_every_type_gives_the_packages_values_across_threads_and_batches(path, monkeypatch, kind, shape):
    """The file's rows are 512 long. The real ones may end inside a block, or be longer than a batch."""
    monkeypatch.setattr(gguf_file, "PIECE", 1024)
    monkeypatch.setattr(gguf_file, "BATCH", 4096)
    write_stored(path, {"a.weight": any_bytes(kind, 21, 512)}, {"comfy.gguf.orig_shape.a.weight": list(shape)})
    expected = decoded_by_the_package(path)["a.weight"].view(shape)
    with opened(path) as checkpoint:
        assert checkpoint.is_gguf and checkpoint.entries == {"a.weight": ("BF16", shape)}
        assert torch.equal(rows(checkpoint, "a"), expected)
        torch.testing.assert_close(checkpoint.read("a.weight"), expected.bfloat16(), rtol=0, atol=0)


def test_a_layer_of_more_than_a_real_batch(path):
    write_stored(path, {"a.weight": any_bytes("Q4_K", gguf_file.BATCH // 768 + 2000, 768)})
    with opened(path) as checkpoint:
        assert torch.equal(rows(checkpoint, "a"), decoded_by_the_package(path)["a.weight"])


@pytest.mark.parametrize("alignment", [8, 32, 4096])
def test_plain_tensors_and_text_come_back_as_stored(path, alignment):
    plain = {kind: torch.randn(3, 5).mul(9).to(dtype) for kind, dtype in gguf_file.TYPES.items() if kind in dir(Type)}
    plain["F32"] = torch.empty(0)  # as the marker tensor of Qwen-Image-Edit-2511
    tensors = {kind: (kind, (x.view(torch.uint8) if kind == "BF16" else x).numpy()) for kind, x in plain.items()}
    texts = {"config": '{"a": "é"}', "general.architecture": "pig"}
    others = {"general.alignment": alignment, "n": 1, "x": 0.5, "on": True, "words": ["a", "b"], "many": [1] * 99}
    write_stored(path, tensors, texts | others | {"_quantization_metadata": '{"layers": {}}'})
    with opened(path) as checkpoint:
        assert checkpoint.metadata == texts and len(checkpoint.entries) == 8
        for kind, x in plain.items():
            torch.testing.assert_close(checkpoint.read(kind), x, rtol=0, atol=0)


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_shapes_that_a_writer_in_cpp_changed_are_repaired(path, prefix):
    shapes = {"x_pad_token": (1, 64), "blocks.3.modulation": (1, 6, 64), "head.modulation": (1, 2, 64)}
    shapes |= {"patch_embedding.weight": (64, 36, 1, 2, 2), "patch_embedding.bias": (64,), "norm.weight": (64,)}
    shapes |= {"other.patch_embedding.weight": (64, 3, 2, 2), "other.patch_embedding.bias": (64,)}
    weights = {prefix + key: torch.randn(shape) for key, shape in shapes.items()}
    expected = write_gguf(path, weights, stored_shape=as_in_cpp)
    assert decoded_by_the_package(path)[f"{prefix}patch_embedding.weight"].shape == (64 * 36, 1, 2, 2)
    with opened(path) as checkpoint:
        assert all(torch.equal(checkpoint.read(key, decoded_as=torch.float32), x) for key, x in expected.items())


@pytest.mark.parametrize(
    "tensors, metadata, message",
    [
        ({"patch_embedding.bias": ONES}, {}, "lacks patch_embedding.weight"),
        ({"a.weight": ("I8", np.ones((4, 8), np.int8))}, {"comfy.gguf.quant.a.weight": "{}"}, "ConvRot weights"),
        ({"a": any_bytes("Q8_K", 1, 256)}, {}, "GGUF type Q8_K, which the installed gguf package cannot decode"),
        ({"a": ONES}, {"comfy.gguf.orig_shape.a": [4, 9]}, "the original shape of a does not fit"),
        ({"a": ONES}, {"comfy.gguf.orig_shape.a": [-4, -8]}, "the original shape of a does not fit"),
        ({"a": ONES}, {"comfy.gguf.orig_shape.a": "32"}, "the original shape of a does not fit"),
        ({"audio_adaln_single.linear.weight": ONES}, {"config": '{"vae": {}}'}, "has lost the `config`"),
        ({}, {"general.architecture": "llama"}, "holds no tensors"),
    ],
)
def test_a_file_that_cannot_run_says_why(path, tensors, metadata, message):
    assert message in refusal(write_stored(path, tensors, metadata))


def test_a_split_or_big_endian_file_is_named(path):
    assert "big-endian" in refusal(write_stored(path, {"a": ONES}, endianess=gguf.GGUFEndian.BIG))
    writer = gguf.GGUFWriter(path, "flux", split_max_tensors=1)
    for key in "ab":
        writer.add_tensor(key, ONES[1])
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    for part in (1, 2):
        assert "one of 2 parts of a split GGUF" in refusal(path.with_name(f"model-0000{part}-of-00002.gguf"))


def text(value):
    return struct.pack("<Q", len(value)) + value


def start(tensors=1, values=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, values)


def tensor(name=b"a", shape=(8,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


HEADERS = [
    (start(version=1), "GGUF file of version 1"),
    (start(version=4), "GGUF file of version 4"),
    (start(tensors=2**60), "tensors, and the limit is 65,536"),
    (start(values=2**16 + 1), "metadata entries, and the limit is 65,536"),
    (start(values=1) + struct.pack("<Q", 2**40), "the limit of 16,777,216 bytes"),
    (start(values=1) + text(b"a") + struct.pack("<IIQ", 9, 0, 2**62), "the limit of 16,777,216 bytes"),
    (start(values=1) + text(b"a") + struct.pack("<IIQ", 9, 8, 2**62), "the limit of 16,777,216 bytes"),
    (start(values=1) + text(b"a") + struct.pack("<IIQ", 9, 9, 1), "unknown type"),
    (start(values=1) + text(b"general.alignment") + struct.pack("<II", 4, 0) + tensor(), "alignment is impossible"),
    (start() + tensor(shape=[1] * 9), "dimensions of a tensor, and the limit is 8"),
    (start() + tensor(shape=(2**40, 2**40)), "is cut short"),
    (start() + tensor(shape=(0, 2**63)), "do not fit"),
    (start() + tensor(kind=12), "do not fit"),
    (start() + tensor(kind=999), "GGUF type number 999"),
    (start(2) + tensor() + tensor(b"b", offset=16), "do not fit"),
    (start(2) + tensor() + tensor(offset=32), "two tensors have one name"),
]


@pytest.mark.parametrize("header, message", HEADERS, ids=[message for _, message in HEADERS])
def test_a_header_past_a_limit_or_against_the_format_is_refused(path, header, message):
    path.write_bytes(header + bytes(100))
    assert message in refusal(path)


@pytest.mark.slow
def test_a_file_cut_anywhere_says_so_and_a_changed_header_gives_no_other_error(path):
    metadata = {"config": "{}", "words": ["a"], "comfy.gguf.orig_shape.b": [2, 16]}
    whole = write_stored(path, {"b": any_bytes("Q8_0", 1, 32), "a": ONES}, metadata).read_bytes()
    for size in range(4, len(whole)):
        path.write_bytes(whole[:size])
        assert "is a GGUF file that is cut short" in refusal(path)
    for at, byte in ((at, byte) for at in range(4, len(whole) - 192) for byte in (0, 9, 255)):
        path.write_bytes(whole[:at] + bytes([byte]) + whole[at + 1 :])
        try:
            with opened(path) as checkpoint:
                assert all(checkpoint.read(key).shape == x.shape for key, x in checkpoint.entries.items())
        except ValueError as error:
            assert path.name in str(error)


@pytest.mark.parametrize("kind", ["Q4_K", *(pytest.param(x, marks=pytest.mark.slow) for x in ("Q8_0", "BF16"))])
@pytest.mark.parametrize("first, last", [(0.5, 1), (0.96, 1), (0.3, 0.4), (0, 1)])
def test_an_unfinished_download_is_refused_with_the_cause(path, weights, kind, first, last):
    write_gguf(path, weights, kind)
    whole = path.read_bytes()
    path.write_bytes(with_zeros(whole, int(len(whole) * first) >> 12 << 12, int(len(whole) * last)))
    assert "its download or copy did not finish" in refusal(path)


def test_a_damaged_scale_is_named(path):
    _, data = any_bytes("Q4_K", 4, 256)
    data[2, :2].view(np.float16)[:] = math.inf
    with opened(write_stored(path, {"a.weight": ("Q4_K", data)})) as checkpoint:  # noqa: SIM117
        with pytest.raises(ValueError, match="a holds NaN or infinity"):
            rows(checkpoint, "a")


def test_the_content_tells_the_format_and_a_folder_may_hold_the_file(path, saved):
    with opened(saved({"a": torch.ones(2)}).rename(path)) as checkpoint:
        assert not checkpoint.is_gguf
    for name in (write_stored(path, {"a": ONES}), path.parent):
        with opened(name) as checkpoint:
            assert checkpoint.is_gguf
    with opened(path.rename(path.with_suffix(".safetensors"))) as checkpoint:
        assert checkpoint.is_gguf and checkpoint.read("a").sum() == 32


def test_without_the_package_only_gguf_files_need_it(path, saved, monkeypatch):
    write_stored(path, {"a": ONES})
    monkeypatch.delitem(sys.modules, gguf_file.__name__)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with opened(saved({"a": torch.ones(2)})), pytest.raises(OSError, match="pip install -U gguf"), opened(path):
        pass
