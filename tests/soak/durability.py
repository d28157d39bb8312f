"""Runs the crash test of durable sequences for hundreds of faults, on each kind of store."""

import argparse
import os
import random
import sys
import tempfile
import warnings
from pathlib import Path

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("STEPSERVE_BINARY", str(Path(__file__).parents[2] / "target/release/stepserve"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from durable import crashes
from durable.stores import S3, Folder
from server.folders import write_model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=150, help="on each store (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=random.randrange(2**32), help="default: a fresh one")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", r".*torch\.jit\.\w+.* (is|are) deprecated")
    for kind in (Folder, S3):
        with tempfile.TemporaryDirectory(prefix="stepserve-soak-") as folder:
            print(f"{kind.__name__}, with the seed {options.seed}", flush=True)
            store, model = (
                kind(Path(folder)),
                write_model(Path(folder, "smoke"), crashes.Smoke(), durable=True, max_batch=4),
            )
            try:
                counts = crashes.run(store, model, options.faults, options.seed, clients=8)
            finally:
                store.close()
            print(", ".join(f"{count:,} {what}" for what, count in sorted(counts.items())))


if __name__ == "__main__":
    main()
