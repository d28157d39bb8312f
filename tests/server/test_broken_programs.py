"""A file that is not a program for this machine is named for what it is, with the fix."""

import json
import re
import zipfile

import pytest
import torch
from torch import nn

from server.artifacts import export, ops_library, package
from server.calls import assert_names
from server.compilable import Gru
from server.folders import save_script, write_manifest, write_model
from server.programs import Reverse
from server.refusals import blamed_line, refusal


def truncated_package(path):
    whole = package(Gru()).read_bytes()
    path.write_bytes(whole[: len(whole) // 2])


def truncated_script(path):
    save_script(Gru(), path)
    path.write_bytes(path.read_bytes()[:-100])


def lfs_pointer(path):
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1024\n")


def repacked(suffix, edit):
    def write(path):
        with zipfile.ZipFile(package(Gru())) as old, zipfile.ZipFile(path, "w") as new:
            for name in old.namelist():
                data = old.read(name)
                new.writestr(name, edit(data) if name.endswith(suffix) else data)

    return write


def compiled_for(**target):
    return repacked("metadata.json", lambda data: json.dumps(json.loads(data) | target))


def from_another_pytorch(library):
    """A package from a newer PyTorch calls functions that this one lacks."""
    assert b"aoti_torch_empty_strided" in library
    return library.replace(b"aoti_torch_empty_strided", b"aoti_torch_empty_future2")


# The file's name, how it is made, and patterns for what it is and for the fix.
CASES = {
    "truncated package": ("model.pt2", truncated_package, "truncated", "again"),
    "truncated TorchScript": ("model.pt", truncated_script, "truncated", "again"),
    "empty file": ("model.pt", lambda path: path.touch(), "empty", "again"),
    "never compiled": (
        "model.pt2",
        lambda path: torch.export.save(export(Gru()), path),
        r"torch\.export",
        "aoti_compile_and_package",
    ),
    "state_dict": ("model.pt", lambda path: torch.save(Gru().state_dict(), path), "state_dict", "export"),
    "Git LFS pointer": ("model.pt2", lfs_pointer, "Git LFS", "git lfs pull"),
    "another device": ("model.pt2", compiled_for(AOTI_DEVICE_KEY="cuda"), "cuda", "--device|export"),
    "another architecture": ("model.pt2", compiled_for(AOTI_MACHINE="s390x"), "s390x", "export"),
    "another CPU": ("model.pt2", compiled_for(AOTI_CPU_ISA="AVX9000"), "AVX9000", "export"),
    "another PyTorch": ("model.pt2", repacked(".so", from_another_pytorch), "PyTorch", "export"),
}


@pytest.fixture
def model(tmp_path_factory):
    """A folder whose path holds none of the words that the tests look for."""
    return tmp_path_factory.mktemp("model")


@pytest.mark.parametrize("case", CASES)
def test_unusable_file_is_named_for_what_it_is(model, case):
    name, write, what, fix = CASES[case]
    write(model / name)
    write_manifest(model, Gru.tensors, program=name)
    message = refusal(model, "--device", "cpu")
    assert blamed_line(message, model) == 1
    assert_names(message, name)
    assert re.search(what, message), message
    assert re.search(fix, message), message
    assert "frame #" not in message


@pytest.mark.parametrize(
    ("dtype", "shape", "words"),
    [
        ("float32", "[9]", [8, 9]),
        ("float32", "[4]", [8, 4]),
        ("float32", "[2, 4]", []),
        ("float32", "[-1], max_shape = [8]", [8]),
        ("float64", "[8]", []),
    ],
    ids=["larger", "smaller", "rank", "free", "dtype"],
)
def test_input_that_the_package_was_not_exported_for_is_refused(model, dtype, shape, words):
    """The package itself would read out of bounds or return garbage."""
    module = Gru()
    module.tensors = module.tensors.replace(
        '"float32", shape = [8], feed = "y"', f'"{dtype}", shape = {shape}'
    )
    write_model(model, module, package=package(Gru()), max_batch=4)
    message = refusal(model, "--device", "cpu")
    assert blamed_line(message, model) in (1, 5)
    assert_names(message.split("model.toml:", 1)[1], *words)


def test_package_given_too_few_inputs_is_refused(model):
    module = Gru()
    module.tensors = re.sub(r'.*name = "hidden",.*\n', "", module.tensors)
    write_model(model, module, package=package(Gru()))
    assert_names(refusal(model, "--device", "cpu").split("model.toml:", 1)[1].lstrip("0123456789"), 1, 2)


class NeedsOps(nn.Module):
    tensors = Reverse("float32").tensors

    def forward(self, x):
        return torch.ops.testing.triple(x)


def test_program_with_an_unknown_operator_is_pointed_to_ops(model):
    ops_library()
    assert_names(refusal(write_model(model, NeedsOps())), "testing::triple", "ops")
