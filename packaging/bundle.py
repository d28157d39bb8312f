"""Packs a built stepserve, the exporter and tests/gpu into one file that Python runs."""

import argparse
import sys
import zipfile
from pathlib import Path

from binary import ROOT, Binary

LIMIT_BYTES = 50 << 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("folder", type=Path, help="where to write the bundle")
    args = parser.parse_args()

    binary = Binary(args.binary)
    args.folder.mkdir(parents=True, exist_ok=True)
    path = args.folder / f"{binary.name('test')}.pyz"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as bundle:
        bundle.writestr("__main__.py", f"from gpu.main import main\n\nmain(built_for={binary.torch!r})\n")
        bundle.writestr("gpu/stepserve", binary.relocatable())
        bundle.write(ROOT / "LICENSE", "LICENSE")
        for package in (ROOT / "tests/gpu", ROOT / "python/stepserve"):
            for source in sorted(package.rglob("*.py")):
                bundle.write(source, source.relative_to(package.parent))
    if (size := path.stat().st_size) >= LIMIT_BYTES:
        sys.exit(f"error: expected {path} to be under {LIMIT_BYTES >> 20} MiB, got {size >> 20} MiB")
    print(path)


if __name__ == "__main__":
    main()
