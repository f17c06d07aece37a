import json
import random
import shutil

import pytest
import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file, save_file

from quickdit.cli import main
from quickdit.engine import load
from quickdit.engine.files.checkpoint import open_checkpoint
from quickdit.engine.files.model_files import find_files
from quickdit.tests.support.fake_hub import folder_pin
from quickdit.tests.support.oracle import velocity

INDEX = "diffusion_pytorch_model.safetensors.index.json"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_diffusers_folder_opens_by_any_of_its_names_under_one_pin(checkpoint, sharded):
    shards, expected = sorted(sharded.glob("*.safetensors")), velocity(checkpoint)
    assert len(shards) > 1
    for name in (sharded, sharded.parent, sharded / INDEX, shards[-1], f' "{sharded}/" '):
        assert torch.equal(velocity(name, sha256=folder_pin(sharded)), expected)


def test_unsharded_and_variant_folders(oracle, checkpoint, tmp_path):
    oracle.save_pretrained(tmp_path / "one")
    oracle.save_pretrained(tmp_path / "variant", variant="bf16", max_shard_size="4MB")
    (tmp_path / "dotted").mkdir()
    save_torch_state_dict(
        oracle.state_dict(),
        tmp_path / "dotted",
        filename_pattern="qwen_2.1_bf16{suffix}.safetensors",
        max_shard_size="4MB",
    )
    for name in ("one", "variant", "dotted"):
        assert torch.equal(velocity(tmp_path / name), velocity(checkpoint))
    edit_json(tmp_path / "one" / "config.json", causal_condition=False)
    with pytest.raises(ValueError, match="has causal_condition False"):
        load(tmp_path / "one")


def test_a_folder_of_links_as_in_the_hub_cache(checkpoint, sharded, tmp_path):
    for number, path in enumerate(list(sharded.iterdir())):
        path.symlink_to(path.rename(tmp_path / f"blob{number}"))
    assert torch.equal(velocity(sharded, sha256=folder_pin(sharded)), velocity(checkpoint))


def test_the_pin_covers_every_file(sharded):
    pin = folder_pin(sharded)
    for path in sharded.iterdir():
        content = path.read_bytes()
        path.write_bytes(content + b" " if path.suffix == ".json" else content[:-1] + bytes([content[-1] ^ 1]))
        with pytest.raises(ValueError, match=f"its SHA-256 is {folder_pin(sharded)}, not {pin}"):
            load(sharded, sha256=pin)
        path.write_bytes(content)


@pytest.mark.parametrize(
    "name", ["../x.safetensors", "/x.safetensors", "..\\x.safetensors", "C:x.safetensors", "x.bin", 1]
)
def test_an_index_cannot_name_a_file_elsewhere_or_a_pickle(checkpoint, sharded, name):
    shutil.copy(checkpoint, sharded.parent / "x.safetensors")
    edit_json(sharded / INDEX, weight_map={"img_in.weight": name})
    with pytest.raises(ValueError, match="not a safetensors file in the same folder"):
        load(sharded / INDEX)


def test_what_a_folder_lacks_is_named(sharded, tmp_path):
    first, *_, last = sorted(sharded.glob("*.safetensors"))
    edit_json(sharded / "config.json", axes_dims_rope=[32, 48, 48])
    with pytest.raises(ValueError, match=r"has axes_dims_rope \[32, 48, 48\]"):
        load(sharded)
    last.unlink()
    with pytest.raises(FileNotFoundError, match=f"lacks the shards {last.name}"):
        load(sharded)
    (sharded / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match=f"needs its index, {INDEX}"):
        load(first)
    with pytest.raises(ValueError, match="holds 0 models"):
        load(tmp_path)
    with pytest.raises(FileNotFoundError, match="nothing does not exist"):
        load(tmp_path / "nothing")
    with pytest.raises(FileNotFoundError, match="~nobody's model does not exist"):
        load("~nobody's model")


def test_any_damage_to_a_header_loads_or_gets_a_message(checkpoint, tmp_path):
    whole, path, chance = checkpoint.read_bytes(), shutil.copy(checkpoint, tmp_path), random.Random(0)
    messages = []
    with open(path, "rb+", buffering=0) as file:  # noqa: PTH123
        for _ in range(200):
            at = chance.randrange(8 + int.from_bytes(whole[:8], "little"))
            file.seek(at)
            file.write(bytes([chance.choice(b'0129-.,"{[ eIF\xff')]))
            try:
                load(path, device="cpu")
            except ValueError as error:
                messages.append(str(error))
            file.seek(at)
            file.write(whole[at : at + 1])
    assert len(messages) > 150
    assert all(message.startswith(checkpoint.name) for message in messages)


def test_macos_sidecars_in_a_folder_are_no_models(checkpoint, sharded):
    pin = folder_pin(sharded)
    for path in list(sharded.iterdir()):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\x16\7" + bytes(4092))
    assert torch.equal(velocity(sharded, sha256=pin), velocity(checkpoint))
    with pytest.raises(ValueError, match="a note that macOS keeps"):
        load(min(sharded.glob("._*.safetensors")))


def test_bytes_after_the_last_tensor_are_ignored(checkpoint, tmp_path):
    (path := tmp_path / "longer.safetensors").write_bytes(checkpoint.read_bytes() + b"signed" + bytes(1 << 20))
    assert torch.equal(velocity(path), velocity(checkpoint))


def test_a_folder_with_fewer_blocks_than_its_config_or_its_index_says_is_refused(sharded, tmp_path, capsys):
    def assert_refused(message):
        with pytest.raises(ValueError, match=message):
            load(sharded)
        for command in (["verify", sharded], ["convert", sharded, tmp_path / "new.safetensors"]):
            assert main(list(map(str, command))) == 1
            assert message in capsys.readouterr().err

    edit_json(sharded / "config.json", num_layers=3)
    assert_refused("holds only 2 of the 3 blocks")
    (sharded / "config.json").unlink()
    for path in sharded.glob("*.safetensors"):
        save_file({key: x.clone() for key, x in load_file(path).items() if "blocks.1." not in key}, path)
    assert_refused("its shards lack: transformer_blocks.1.")


def test_a_file_that_changes_while_it_is_open_is_refused(saved):
    files = find_files(saved({"x": torch.ones(2)}))
    with pytest.raises(ValueError, match="changed on disk"), open_checkpoint(files):
        saved({"x": torch.ones(3)})


def test_a_folders_only_model_is_found_with_a_suffix_in_upper_case(checkpoint, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    path = shutil.copy(checkpoint, folder / "MODEL.SAFETENSORS")
    assert find_files(folder).weights == [path]
