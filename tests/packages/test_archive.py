"""The archive of `make dist`, unpacked somewhere else."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from harness import ROOT, environment

from packages.installed import call, pack, serve_every_kind_of_model, succeed

HOST_LIBRARY = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|util|pthread|gcc_s|stdc\+\+))\.so")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("with a space")
    archive = pack("dist.py", folder, "--level", 0)
    succeed("tar", "-xf", archive, cwd=folder)
    archive.unlink()
    yield folder / archive.name.removesuffix(".tar.gz")
    shutil.rmtree(folder)


def test_archive_serves_every_kind_of_model_with_its_own_libraries_alone(home, tmp_path):
    mapped = serve_every_kind_of_model(home / "bin/stepserve", tmp_path)
    assert home / "lib/stepserve/libtorch_cpu.so" in mapped
    code = {path for path in mapped if ".so" in path.name and not HOST_LIBRARY.match(path.name)}
    # An AOTInductor package is unpacked into a temporary folder.
    folders = {path.parent for path in code if not path.parent.match("stepserve-??????")}
    assert folders == {home / "lib/stepserve"}


def test_binary_no_longer_looks_where_it_was_built(home):
    dynamic = succeed("readelf", "--dynamic", home / "lib/stepserve/stepserve")
    assert re.findall(r"R(?:UN)?PATH.*\[(.*)\]", dynamic) == ["$ORIGIN"]


def test_cpu_archive_has_no_python_and_no_gpu_kernels(home):
    names = [path.name for path in home.rglob("*")]
    assert "libtorch_cpu.so" in names
    assert not [name for name in names if re.search(r"python|\.py$|_cuda|cublas|cudnn|nccl", name)]


def test_link_on_the_path_finds_the_libraries(home, tmp_path):
    (tmp_path / "stepserve").symlink_to(home / "bin/stepserve")
    version = succeed("stepserve", "--version", env=environment({"PATH": f"{tmp_path}:/usr/bin:/bin"}))
    assert home.name.startswith(version.replace(" ", "-") + "-torch")


def test_missing_libtorch_is_one_line_with_the_cause_and_the_fix(home, tmp_path):
    shutil.copytree(home / "bin", tmp_path / "bin")
    done = call(tmp_path / "bin/stepserve", "serve", tmp_path, env=environment())
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert f"{tmp_path}/lib/stepserve/libtorch_cpu.so" in line
    assert "unpack the whole archive" in line


def test_bash_completes_a_command(home):
    script = 'source "$0"; COMP_WORDS=(stepserve gen); COMP_CWORD=1; _stepserve stepserve gen stepserve'
    completions = home / "share/bash-completion/completions/stepserve"
    assert succeed("bash", "-c", f"{script}; echo $COMPREPLY", completions) == "generate"


def test_licences_cover_the_server_its_crates_and_every_library(home):
    docs = home / "share/doc/stepserve"
    assert (docs / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    crates, libraries = (docs / "LICENSE-crates").read_text(), (docs / "LICENSE-libraries").read_text()
    assert re.search(r"^tonic \S+ \(MIT\)$", crates, re.MULTILINE)
    assert "Permission is hereby granted" in crates
    assert "From PyTorch:" in libraries
    assert not [path.name for path in (home / "lib/stepserve").glob("*.so*") if path.name not in libraries]


def find_libtorch(release, folder):
    return call(ROOT / "packaging/find-libtorch.sh", release, "python3", folder)


def test_build_refuses_a_libtorch_of_another_release_and_names_the_setting():
    folder, release = Path(torch.__file__).parent.resolve(), ".".join(torch.__version__.split(".")[:2])
    assert find_libtorch(release, folder).stdout.strip() == str(folder)
    refused = find_libtorch("2.0", folder)
    assert refused.returncode == 1
    assert f"found {release}; add TORCH={release}" in refused.stderr


def test_build_refuses_a_folder_that_is_no_libtorch(tmp_path):
    refused = find_libtorch("2.15", tmp_path)
    assert refused.returncode == 1
    assert f"{tmp_path} has no lib/libtorch_cpu.so" in refused.stderr
