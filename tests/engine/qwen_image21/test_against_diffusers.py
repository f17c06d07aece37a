import pytest
import torch
from safetensors.torch import save_file

from quickdit.engine import load
from quickdit.tests.support.devices import DEVICE
from quickdit.tests.support.measures import relative_error
from quickdit.tests.support.oracle import CONTEXT_DIM, diffusers_model, diffusers_velocity
from quickdit.tests.support.written_out import written_out

# batch, text length, target, references' sizes, slots, masked text of each row
CASES = {
    "text only": (1, 11, (4, 6), [], [], None),
    "one token": (1, 1, (2, 2), [], [], None),
    "an odd side": (1, 5, (3, 8), [(5, 4)], [2], None),
    "ragged tiles": (1, 130, (45, 8), [], [], None),
    "references first, adjacent and last": (1, 9, (4, 4), [(2, 2), (4, 6), (6, 2), (2, 4)], [0, 3, 3, 9], None),
    "references without slots": (1, 6, (4, 4), [(2, 4), (4, 2), (2, 2)], [1], None),
    "sixteen references": (1, 20, (2, 4), [(2, 2)] * 16, list(range(2, 18)), None),
    "a batch": (3, 7, (4, 2), [(4, 4)], [4], None),
    "masks": (3, 10, (4, 4), [(2, 6), (4, 4)], [3, 6], [[7, 8, 9], [1, 3, 4, 5], []]),
    "left padding": (2, 6, (2, 6), [], [], [[0, 1], [0]]),
    "all text masked": (2, 4, (4, 4), [], [], [[0, 1, 2, 3], [3]]),
}


def error(model, oracle, batch, text, target, sizes, slots, masked):
    context, latent = torch.randn(batch, text, CONTEXT_DIM), torch.randn(batch, 64, *target)
    references, sigma = [torch.randn(batch, 64, *size) for size in sizes], torch.tensor([0.5, 1.0, 0.03125])[:batch]
    mask = masked and torch.tensor([[index not in row for index in range(text)] for row in masked])
    velocity = model.step(model.prefill(context, target, references, slots, mask), latent, sigma)
    return relative_error(velocity.cpu(), diffusers_velocity(oracle, latent, sigma, context, references, slots, mask))


@pytest.mark.parametrize("case", CASES)
def test_exact_equals_diffusers(oracle, checkpoint, case):
    assert error(load(checkpoint, "exact", device=DEVICE, dtype=torch.float32), oracle, *CASES[case]) < 1e-4


@pytest.mark.parametrize("precision, attention", [("int8", "8bit"), ("int8", "exact"), ("exact", "8bit")])
def test_quantized_selections_are_near_diffusers(oracle, checkpoint, precision, attention):
    model = load(checkpoint, precision, attention, DEVICE)
    for case in CASES:
        assert 1e-3 < error(model, oracle, *CASES[case]) < 0.04, case


def test_sizes_come_from_the_file(tmp_path):
    oracle = diffusers_model(heads=3, blocks=1)
    save_file(oracle.state_dict(), tmp_path / "three heads.safetensors")
    model = load(tmp_path / "three heads.safetensors", "exact", device="cpu")
    assert error(model, oracle, *CASES["masks"]) < 1e-4
    with pytest.raises(ValueError, match="multiples of 256, not 384 and 1152"):
        load(tmp_path / "three heads.safetensors", "int8")


@pytest.mark.parametrize(
    "target, sizes", [((3, 5), [(4, 4), (2, 7)]), ((45, 80), [(3, 5)]), ((63, 65), [(6, 3), (5, 5)])]
)
def test_sizes_that_diffusers_cannot_take_equal_its_layers_on_comfyuis_positions(oracle, checkpoint, target, sizes):
    context, latent, slots = torch.randn(1, 6, CONTEXT_DIM), torch.randn(1, 64, *target), [2, 5][: len(sizes)]
    references, model = [torch.randn(1, 64, *size) for size in sizes], load(checkpoint, "exact", dtype=torch.float32)
    velocity = model.step(model.prefill(context, target, references, slots), latent, 0.5)
    assert (
        relative_error(velocity[0].flatten(1).cpu(), written_out(oracle, latent, 0.5, context, references, slots))
        < 1e-4
    )


def test_those_layers_written_out_equal_diffusers_where_it_can_tell(oracle):
    latent, inputs = torch.randn(1, 64, 4, 6), (torch.randn(1, 6, CONTEXT_DIM), [torch.randn(1, 64, 2, 4)], [3])
    expected = diffusers_velocity(oracle, latent, torch.tensor([0.5]), *inputs)
    assert relative_error(written_out(oracle, latent, 0.5, *inputs), expected[0].flatten(1)) < 1e-4
