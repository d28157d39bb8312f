"""Packs a built stepserve, with the libraries that it needs, into an archive that runs from any folder."""

import argparse
import io
import tarfile
from pathlib import Path

import libraries
import licences
from binary import ROOT, Binary, output

COMPLETIONS = {
    "bash": "share/bash-completion/completions/stepserve",
    "fish": "share/fish/vendor_completions.d/stepserve.fish",
    "zsh": "share/zsh/site-functions/_stepserve",
}


def contents(binary: Binary, device: str, manifest: Path) -> dict[str, bytes | Path]:
    """Laid out like /usr/local, so that it can be unpacked there."""
    needed = libraries.needed(binary, device)
    return {
        "bin/stepserve": ROOT / "packaging/launcher.sh",
        "lib/stepserve/stepserve": binary.relocatable(),
        **{f"lib/stepserve/{name}": path for name, path in needed.items()},
        **{path: output(binary.path, "completions", shell).encode() for shell, path in COMPLETIONS.items()},
        "share/doc/stepserve/LICENSE": ROOT / "LICENSE",
        "share/doc/stepserve/LICENSE-crates": licences.of_crates(manifest).encode(),
        "share/doc/stepserve/LICENSE-libraries": licences.of_libraries(
            needed.values(), binary.libraries.parent
        ).encode(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("folder", type=Path, help="where to write the archive")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--manifest", type=Path, default=ROOT / "Cargo.toml", help="the binary's Cargo.toml")
    parser.add_argument("--level", type=int, choices=range(10), default=6, help="gzip's level")
    args = parser.parse_args()

    binary = Binary(args.binary)
    name, files = binary.name(args.device), contents(binary, args.device, args.manifest)
    args.folder.mkdir(parents=True, exist_ok=True)
    partial = args.folder / f"{name}.partial"
    with tarfile.open(partial, "w:gz", compresslevel=args.level) as archive:
        for path, source in files.items():
            entry = tarfile.TarInfo(f"{name}/{path}")
            entry.mode = 0o644 if path.startswith("share/") else 0o755
            entry.mtime = int(binary.path.stat().st_mtime)
            entry.size = len(source) if isinstance(source, bytes) else source.stat().st_size
            with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as data:
                archive.addfile(entry, data)
    print(partial.rename(args.folder / f"{name}.tar.gz"))


if __name__ == "__main__":
    main()
