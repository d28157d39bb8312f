"""Exports the forecast example if need be, serves it, and prints a forecast that came over gRPC."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

EXAMPLE = Path(__file__).parent / "forecast"
READY_TIMEOUT_SECONDS = 300


@contextmanager
def serving(binary: Path, model: Path) -> Iterator[str]:
    """Runs the server on free loopback ports, and yields its address once the model is warm."""
    flags = ["--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0", "--log-format", "json"]
    with tempfile.NamedTemporaryFile(prefix="stepserve-", suffix=".log") as log:
        server = subprocess.Popen(
            [str(binary.resolve()), "serve", str(model), *flags], stdout=log, stderr=log
        )
        try:
            yield wait_until_ready(server, Path(log.name))
        finally:
            server.terminate()
            try:
                server.wait(30)
            except subprocess.TimeoutExpired:
                server.kill()
                server.wait()


def wait_until_ready(server: subprocess.Popen[bytes], log: Path) -> str:
    deadline = time.monotonic() + READY_TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        whole_lines = log.read_text(errors="replace").split("\n")[:-1]
        records = [json.loads(line) for line in whole_lines if line.startswith("{")]
        by_message = {record.get("message"): record for record in records}
        if "ready" in by_message and "listening" in by_message:
            return str(by_message["listening"]["address"])
        time.sleep(0.05)
    sys.exit(f"The server did not become ready. Its log:\n{log.read_text(errors='replace')}")


def run(script: str, *args: str) -> None:
    # Tracing reads every attribute of a model, and transformers warns about several.
    env = {"TRANSFORMERS_VERBOSITY": "error", **os.environ}
    if subprocess.run([sys.executable, str(EXAMPLE / script), *args], env=env).returncode != 0:
        sys.exit(f"{EXAMPLE / script} failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the stepserve program")
    parser.add_argument("models", type=Path, help="the folder in which the exported model is kept")
    args = parser.parse_args()
    if not args.binary.is_file():
        parser.error(f"{args.binary} is missing: run `make build`")

    model = args.models / "chronos"
    if not (model / "model.toml").exists():
        print(f"Exporting amazon/chronos-bolt-tiny to {model} ...", flush=True)
        run("export.py", str(model))
    with serving(args.binary, model) as target:
        print(f"Serving {model} on {target}\n", flush=True)
        run("client.py", "--target", target)

    print("\nThe server has stopped. To serve the model yourself, and query it from another terminal:")
    print(" ", shlex.join([str(args.binary), "serve", str(model)]))
    print(" ", shlex.join([nearby(sys.executable), nearby(EXAMPLE / "client.py")]))


def nearby(path: str | Path) -> str:
    return min(str(path), os.path.relpath(path), key=len)


if __name__ == "__main__":
    main()
