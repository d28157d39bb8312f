"""Each file of a model is checked by what its format offers."""

import zipfile

import numpy as np
import pytest
from harness import Server, run

from server.archives import flip_bit, rewrite_compressed, rewrite_without_checksums, stored_bytes
from server.artifacts import ops_library, package
from server.calls import assert_close, assert_names, f32, infer, normal
from server.compilable import Gru
from server.folders import save_script, write_model
from server.oracle import gru_rollout
from server.programs import Counter
from server.refusals import refusal

FORMATS = ["model.pt", "model.pt2"]


def write_gru(folder, name):
    return write_model(folder, Gru(), package=package(Gru()) if name == "model.pt2" else None) / name


def flip_a_weight(program):
    flip_bit(program, Gru().head.weight.detach().numpy().tobytes())


@pytest.mark.parametrize("name", FORMATS)
def test_one_flipped_bit_in_the_weights_is_refused(tmp_path, name):
    program = write_gru(tmp_path / "gru", name)
    flip_a_weight(program)
    (tmp_path / "in.jsonl").write_text('{"model_name": "gru", "inputs": []}\n')
    assert_names(refusal(program.parent), str(program), "damaged", "checksum", "again")
    for command in (["check"], ["replay", tmp_path / "in.jsonl", "--model"]):
        result = run(*command, program.parent)
        assert (result.returncode, f"{program} is truncated or damaged" in result.stderr) == (2, True)


def test_a_flipped_bit_in_a_compressed_entry_is_refused(tmp_path):
    program = write_gru(tmp_path, "model.pt")
    rewrite_compressed(program)
    with zipfile.ZipFile(program) as archive:
        weights = archive.getinfo("model/data/0")
    flip_bit(program, stored_bytes(program, weights))
    assert_names(refusal(tmp_path), str(program), "damaged", "data/0")


def test_a_flipped_bit_in_a_start_program_is_refused(tmp_path):
    module = Gru()
    module.tensors = module.tensors.replace('init = "zeros"', 'init = "start.first"')
    module.tensors += """
        [start]
        program = "start.pt"
        input = [
            { name = "a", dtype = "float32", shape = [8] },
            { name = "b", dtype = "float32", shape = [16] },
        ]
        output = [
            { name = "unused", dtype = "float32", shape = [8] },
            { name = "first", dtype = "float32", shape = [16] },
        ]
    """
    save_script(Gru(), write_model(tmp_path, module) / "start.pt")
    flip_a_weight(tmp_path / "start.pt")
    assert_names(refusal(tmp_path), "start.pt", "damaged")


def test_archives_that_are_compressed_or_have_no_checksums_are_served(tmp_path):
    for name in FORMATS:
        for rewrite in (rewrite_compressed, rewrite_without_checksums):
            rewrite(write_gru(tmp_path / f"{name}-{rewrite.__name__}", name))
    x = normal(1, 1, 8)
    with Server(tmp_path, args=["--device", "cpu"]) as server:
        for model in tmp_path.iterdir():
            answer = infer(server.client(), model.name, {"x": x}, steps=3)
            assert_close(answer["y"], gru_rollout(Gru(), x, 3))


@pytest.mark.parametrize("share", [0.01, 0.3])
def test_a_truncated_library_of_operators_is_refused(tmp_path, share):
    whole = ops_library().read_bytes()
    (tmp_path / "ops.so").write_bytes(whole[: int(len(whole) * share)])
    assert_names(refusal(write_model(tmp_path, Counter(), ops=["ops.so"])), "ops.so", "truncated", "again")


@pytest.mark.parametrize(
    "change", [lambda data: data[:-1], lambda data: data + bytes(4)], ids=["short", "long"]
)
def test_a_first_value_of_the_wrong_length_is_refused(tmp_path, change):
    module, file = Counter(), tmp_path / "first.npy"
    module.tensors = module.tensors.replace('"zeros"', '"first.npy"')
    np.save(file, f32([1, 2]))
    file.write_bytes(change(file.read_bytes()))
    assert_names(refusal(write_model(tmp_path, module)), "first.npy", 8)
