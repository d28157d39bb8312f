"""Builds two wheels: stepserve-server, which holds a built stepserve, and the Python package."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import licences
from binary import ROOT, Binary, output
from platform_tag import platform_tag

# With PyTorch's release in the version, pip replaces a wheel that was built for another.
PROJECT = """
[build-system]
requires = ["setuptools>=77"]
build-backend = "setuptools.build_meta"

[project]
name = "stepserve-server"
version = "{version}+torch{torch}"
description = "The stepserve server for autoregressive models, built for PyTorch {torch}"
license = "Apache-2.0"
license-files = ["LICENSE*"]
requires-python = ">=3.11"
dependencies = ["torch=={torch}.*"]
scripts = {{ stepserve = "stepserve_server:main" }}

[tool.setuptools]
packages = ["stepserve_server"]
package-data = {{ stepserve_server = ["stepserve", "torch-release"] }}

[tool.distutils.bdist_wheel]
plat-name = "{platform}"
"""
LEFTOVERS = shutil.ignore_patterns("build", "dist", "*.egg-info", "__pycache__", ".*")


def write_package(binary: Binary, site: Path) -> None:
    """What pip installs: the launcher, the binary, and the PyTorch release that it needs."""
    package = site / "stepserve_server"
    shutil.copytree(ROOT / "packaging/stepserve_server", package, ignore=LEFTOVERS)
    (package / "torch-release").write_text(f"{binary.torch}\n")
    (package / "stepserve").write_bytes(binary.relocatable())
    (package / "stepserve").chmod(0o755)


def write_project(binary: Binary, manifest: Path, folder: Path) -> None:
    write_package(binary, folder)
    project = PROJECT.format(version=binary.version, torch=binary.torch, platform=platform_tag(binary.path))
    (folder / "pyproject.toml").write_text(project)
    shutil.copy(ROOT / "LICENSE", folder)
    (folder / "LICENSE-crates").write_text(licences.of_crates(manifest), "utf-8")
    # The wheel holds no library, but code from libtorch's headers is compiled into the binary.
    libtorch = [binary.libraries / name for name in ("libc10.so", "libtorch_cpu.so")]
    notices = licences.of_libraries(libtorch, binary.libraries.parent)
    (folder / "LICENSE-libraries").write_text(notices, "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("folder", type=Path, help="where to write the wheels, in place of earlier ones")
    parser.add_argument("--manifest", type=Path, default=ROOT / "Cargo.toml", help="the binary's Cargo.toml")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        server, client, built = (Path(scratch, name) for name in ("server", "client", "built"))
        write_project(Binary(args.binary), args.manifest, server)
        # Built in place, the wheel would take in modules that an earlier build left in python/build.
        shutil.copytree(ROOT / "python", client, ignore=LEFTOVERS)
        output(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", built, server, client)
        args.folder.mkdir(parents=True, exist_ok=True)
        for wheel in sorted(built.iterdir()):
            # pip refuses `*.whl` if that names two versions of a package.
            for earlier in args.folder.glob(f"{wheel.name.partition('-')[0]}-*.whl"):
                earlier.unlink()
            print(shutil.move(wheel, args.folder))


if __name__ == "__main__":
    main()
