"""safetensors has no checksum, so a file is held to its layout, and shards to each other."""

import json
import shutil

import pytest
import safetensors
from safetensors.torch import load_file, save_file
from server.refusals import refusal

NORM, OTHER_NORM = "model.norm.weight", "model.layers.0.input_layernorm.weight"


@pytest.fixture
def weights(folder, tmp_path):
    return shutil.copytree(folder / "random", tmp_path / "model") / "model.safetensors"


def edit_header(weights, edit):
    data = weights.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    edit(header)
    text = json.dumps(header).encode()
    weights.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def overlap(weights):
    edit_header(weights, lambda header: header.update({OTHER_NORM: header[NORM]}))


def insert_bytes(weights):
    data = weights.read_bytes()
    weights.write_bytes(data[:-1000] + bytes(4) + data[-1000:])


@pytest.mark.parametrize("damage", [overlap, insert_bytes])
def test_a_file_that_the_safetensors_library_refuses_is_refused(weights, damage):
    damage(weights)
    with pytest.raises(safetensors.SafetensorError):
        load_file(weights)
    assert f"{weights}: damaged: expected" in refusal(weights.parent)


def test_shards_of_different_checkpoints_are_refused(weights):
    tensors = load_file(weights)
    save_file({NORM: tensors[NORM]}, weights.with_name("1.safetensors"))
    save_file(tensors | {NORM: -tensors[NORM]}, weights.with_name("2.safetensors"))
    weight_map = dict.fromkeys(tensors, "2.safetensors") | {NORM: "1.safetensors"}
    weights.with_name("model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    weights.unlink()
    message = refusal(weights.parent)
    assert all(part in message for part in (NORM, "1.safetensors", "2.safetensors", "again"))


def test_a_damaged_head_is_not_replaced_by_the_tied_embedding(weights):
    config = weights.with_name("config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    edit_header(weights, lambda header: header["lm_head.weight"]["shape"].reverse())
    assert "tensor `lm_head.weight`: config.json implies the shape" in refusal(weights.parent)
