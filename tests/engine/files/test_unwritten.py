import pytest
import torch
from safetensors.torch import save

from quickdit.cli import main
from quickdit.engine import load
from quickdit.engine.files.checkpoint import open_checkpoint
from quickdit.engine.files.model_files import find_files
from quickdit.tests.support.bad_files import with_zeros
from quickdit.tests.support.random_weights import quantized_by_kitchen

CAUSE = "its download or copy did not finish"
PIECE = 1 << 16  # a download writes whole pieces


@pytest.mark.parametrize("stored", [dict, quantized_by_kitchen])
@pytest.mark.parametrize("start, stop", [(0.5, 1), (0.97, 1), (0.3, 0.4)], ids=["half", "the end", "a gap"])
def test_an_unfinished_download_is_refused_with_the_cause(weights, tmp_path, capsys, stored, start, stop):
    whole, path = save(stored(weights)), tmp_path / "model.safetensors"
    path.write_bytes(with_zeros(whole, int(len(whole) * start) // PIECE * PIECE, int(len(whole) * stop)))
    with pytest.raises(ValueError, match=CAUSE):
        load(path)
    for command in (["verify", path], ["convert", path, tmp_path / "new.safetensors"]):
        assert main(list(map(str, command))) == 1
        assert CAUSE in capsys.readouterr().err


def test_a_blank_end_is_refused_even_if_it_starts_with_a_tensor(weights, saved):
    blank = {key: torch.zeros_like(x) for key, x in weights.items() if key >= "transformer_blocks.1"}
    with pytest.raises(ValueError, match=CAUSE):
        load(saved(weights | blank))


def test_an_unfinished_shard_is_named(sharded):
    shard = min(sharded.glob("*.safetensors"))
    shard.write_bytes(with_zeros(shard.read_bytes(), shard.stat().st_size // 2))
    with pytest.raises(ValueError, match=f"{shard.name} holds only zeros"):
        load(sharded)


def without(where):
    def change(key, x):
        x = x.clone()
        if x.ndim == 2:
            x[where] = 0
        return x

    return change


SOUND = {
    "the last layers": lambda key, x: x * (not key.startswith("txt_in")),
    "a whole block": lambda key, x: x * ("blocks.1" not in key),
    "every output": lambda key, x: x * ("out" not in key),
    "the last rows": without(slice(50, None)),
    "the last columns, before layers of zeros": lambda key, x: (
        without((..., slice(30, None)))(key, x) * ("_q" not in key)
    ),
    "most values": lambda key, x: x * (torch.rand(x.shape) < 0.1) * ("out" not in key),
}


@pytest.mark.parametrize("stored", [dict, quantized_by_kitchen])
@pytest.mark.parametrize("zeros", SOUND)
def test_a_sound_file_with_zeros_loads(weights, saved, stored, zeros):
    # Adding zero clears the sign of a negative one.
    load(saved(stored({key: SOUND[zeros](key, x) + 0.0 for key, x in weights.items()})))


def test_a_tensor_of_more_axes_may_end_any_of_them_in_zeros(saved):
    experts, convolution = torch.randn(4, 256, 1024), torch.randn(64, 1024, 3, 3)
    experts[2, 200:], convolution[5::2, 512:] = 0, 0
    with open_checkpoint(find_files(saved({"experts": experts, "convolution": convolution}))) as checkpoint:
        assert len(checkpoint.entries) == 2
