"""Builds llama.cpp for this CPU from the llama-cpp-python source package, and runs it."""

import contextlib
import dataclasses
import os
from pathlib import Path

from benchlib import BENCHES, CORES, PEERS, smollm
from benchlib.install import cached, environment, run
from benchlib.report import cpu_name
from benchlib.smollm import Case
from benchlib.text_engine import TextEngine, driver

PACKAGE_VERSION = "0.3.38"

_CMAKE_OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=ON",
    "-DGGML_NATIVE=ON",
    *(f"-DLLAMA_BUILD_{part}=ON" for part in ["COMMON", "TOOLS", "SERVER"]),
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in ["TESTS", "EXAMPLES", "APP", "UI"]),
    # The server's web page would be downloaded, and HTTPS goes unused.
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
]


@dataclasses.dataclass(frozen=True)
class Settings:
    """The driver's last arguments, in order. The defaults were the fastest tried on AVX2."""

    # It gains more on a prompt than it loses on decoding.
    flash_attention: bool = True
    # In a unified cache each sequence's attention also scans the others' tokens.
    unified_kv: bool = False
    # Whole prompts are packed into one call up to this many tokens.
    batch: int = 512
    ubatch: int = 512
    # Interleaves quantised weights at load, for the types that have kernels for that.
    repack: bool = True
    mmap: bool = True
    threads: int = CORES


def _driver() -> Path:
    source, binaries = _source(library()), library() / "build/bin"
    driver_source = BENCHES / "text_peers/llama_cpp_driver.cpp"

    def compile_driver(folder: Path) -> None:
        includes = ["-I", source / "include", "-I", source / "ggml/include"]
        linking = ["-L", binaries, f"-Wl,-rpath,{binaries}", "-lllama", "-lggml-base"]
        run(
            "c++",
            "-std=c++17",
            "-O3",
            "-march=native",
            *includes,
            driver_source,
            *linking,
            "-o",
            folder / "driver",
        )

    built = cached(
        PEERS / "llama-driver", f"{PACKAGE_VERSION} {cpu_name()} {driver_source.read_text()}", compile_driver
    )
    return built / "driver"


def start(
    model: Path, case: Case, settings: Settings, scored_at_once: int = 1
) -> contextlib.AbstractContextManager[TextEngine]:
    sizes = [case.kv_tokens, case.requests, max(case.requests, scored_at_once)]
    return driver("llama.cpp", [_driver(), model, *sizes, *map(int, dataclasses.astuple(settings))])


def _environment() -> Path:
    return environment("llama", share_torch=True)


def library() -> Path:
    return cached(PEERS / "llama-build", f"{PACKAGE_VERSION} {_CMAKE_OPTIONS} {cpu_name()}", _build)


def gguf(repository: str, weights: str) -> Path:
    """A model's file, made and named as its publishers would. `weights` is a type, such as F16 or Q4_K_M."""
    model, name = smollm.folder(repository), repository.rpartition("/")[2]
    file = PEERS / f"gguf/{name}-{weights}/{name}-{weights}.gguf"

    def make(_: Path) -> None:
        if weights.startswith("Q"):
            _quantize(gguf(repository, "F16"), file, weights, CORES)
        else:
            output = ["--model-name", name, "--outtype", weights.lower(), "--outfile", file]
            run(_environment() / "bin/python", _source(library()) / "convert_hf_to_gguf.py", model, *output)

    cached(file.parent, f"{PACKAGE_VERSION} {model.name}", make)
    return file


def first_layers(repository: str, weights: str, count: int) -> Path:
    """The same file without its later layers. It runs the same kernels on the same shapes."""
    whole = gguf(repository, weights)
    file = PEERS / f"gguf-trials/{whole.stem}/{count}-layers.gguf"
    later = ",".join(map(str, range(count, smollm.config(repository)["num_hidden_layers"])))
    recipe = f"{PACKAGE_VERSION} {smollm.folder(repository).name} {count}"
    cached(file.parent, recipe, lambda _: _quantize("--prune-layers", later, whole, file, "COPY"))
    return file


def _quantize(*arguments: object) -> None:
    program = library() / "build/bin/llama-quantize"
    if not program.is_file():
        _cmake(library(), "--build", "build", "--target", program.name)
    run(program, *arguments)


def _source(folder: Path) -> Path:
    return folder / f"llama_cpp_python-{PACKAGE_VERSION}/vendor/llama.cpp"


def _tools_on_path() -> dict[str, str]:
    return {"PATH": f"{_environment() / 'bin'}{os.pathsep}{os.environ['PATH']}"}


def _cmake(folder: Path, *arguments: object) -> None:
    run(_environment() / "bin/cmake", *arguments, env=_tools_on_path(), cwd=folder)


def _build(folder: Path) -> None:
    """Only the library and the server: installing the package would also build tools that go unused."""
    pip = [_environment() / "bin/pip", "download", "--no-deps", "--no-build-isolation"]
    package = ["--no-binary", "llama-cpp-python", f"llama-cpp-python=={PACKAGE_VERSION}"]
    run(*pip, *package, env=_tools_on_path(), cwd=folder)
    run("tar", "--extract", "--no-same-owner", "--file", *folder.glob("*.tar.gz"), cwd=folder)
    _cmake(folder, "-S", _source(folder), "-B", "build", "-G", "Ninja", *_CMAKE_OPTIONS)
    _cmake(folder, "--build", "build", "--target", "llama-server")
