"""Gathers the licences of the crates and libraries that go into an archive."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path

from binary import output

NOTICE = re.compile(r"(licen[cs]e|copying|copyright|notice)(?!.*\.(rs|py|pyc|html)$)", re.IGNORECASE)


def of_crates(manifest: Path) -> str:
    host = output("rustc", "--print", "host-tuple").strip()
    command = ("cargo", "metadata", "--format-version=1", "--locked", "--filter-platform", host)
    packages = json.loads(output(*command, "--manifest-path", manifest))["packages"]
    return _render(
        {
            f"{crate['name']} {crate['version']} ({crate['license']})": _notices(
                Path(crate["manifest_path"]).parent.rglob("*")
            )
            for crate in packages
            if crate["source"]
        }
    )


def of_libraries(libraries: Iterable[Path], libtorch: Path) -> str:
    """A wheel's libraries are covered by the notices in that wheel, and the rest by libtorch's own."""
    remaining = {path.resolve() for path in libraries}
    owners = {}
    for wheel in metadata.distributions(path=[str(libtorch.parent)]):
        files = wheel.files or []
        owned = remaining & {Path(file.locate()).resolve() for file in files if ".so" in file.name}
        if owned:
            remaining -= owned
            notices = _notices(Path(file.locate()) for file in files if NOTICE.match(file.name))
            owners[f"{wheel.name} {wheel.version} ({_names(owned)})"] = notices
    if remaining:
        owners[f"libtorch ({_names(remaining)})"] = _notices(libtorch.iterdir())
    for owner in (owner for owner, notices in owners.items() if not notices):
        print(f"warning: {owner} came with no licence; add it before you pass this on", file=sys.stderr)
    return _render(owners)


def _names(paths: Iterable[Path]) -> str:
    return ", ".join(sorted(path.name for path in paths))


def _notices(paths: Iterable[Path]) -> list[Path]:
    return sorted(path for path in paths if NOTICE.match(path.name) and path.is_file())


def _render(owners: Mapping[str, list[Path]]) -> str:
    """Lists the owners, and then each distinct text once, under those who use it."""
    users = defaultdict(set)
    for owner, notices in owners.items():
        for path in notices:
            users[path.read_text("utf-8", "replace").strip()].add(owner)
    sections = [sorted(owners), *([*sorted(names), "", text] for text, names in users.items())]
    return f"\n\n{'=' * 100}\n".join("\n".join(lines) for lines in sections) + "\n"
