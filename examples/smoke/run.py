"""Forecasts where smoke will go with an ensemble, kills the server in mid-run, and goes on with another.

Only the quantiles leave the server. They are streamed to Zarr, and then plotted.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import xarray
from matplotlib.figure import Figure

QUANTILES = {"density:q0.1": "10th percentile", "density:q0.5": "median", "density:q0.9": "90th percentile"}
EVERY = 10


@dataclass
class Server:
    binary: Path
    target: str
    process: subprocess.Popen[bytes]

    def infer(self, *flags: object) -> list[str]:
        """The command for a request of the sequence `plume`."""
        return [
            str(word)
            for word in (self.binary, "infer", "--target", self.target, "--sequence-id", "plume", *flags)
        ]


@contextlib.contextmanager
def serve(binary: Path, model: Path, state: Path) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        target, log = f"unix:{folder}/grpc", Path(folder, "log")
        # Only the checkpoints that we ask for, so that the run goes on just where its saved steps end.
        flags = ["--state-dir", str(state), "--checkpoint-every", "1h"]
        command = [str(binary), "serve", str(model), "--listen", target, "--metrics", "127.0.0.1:0", *flags]
        with log.open("wb") as output, subprocess.Popen(command, stderr=output) as process:
            try:
                while subprocess.run([binary, "health", "--target", target], capture_output=True).returncode:
                    if process.poll() is not None:
                        sys.exit(log.read_text())
                    time.sleep(0.1)
                yield Server(binary, target, process)
            finally:
                process.kill()


def forecast(binary: Path, model: Path, folder: Path, members: int, steps: int) -> None:
    outputs = [word for name in QUANTILES for word in ("--output", name)]
    common = ["--members", members, "--every", EVERY, "--checkpoint", *outputs]
    half = steps // 2

    with tempfile.TemporaryDirectory() as state:
        with serve(binary, model, Path(state)) as server:
            start = ["--sequence-start", "--durable", "--seed", 1]
            subprocess.run(
                server.infer(*start, *common, "--steps", half, "--save", folder / "first.zarr"), check=True
            )
            print(f"{members} members have run {half} steps, and are checkpointed")
            with subprocess.Popen(
                server.infer(*common, "--steps", 1_000_000, "--stream"), stdout=subprocess.PIPE
            ) as client:
                assert client.stdout
                reached = json.loads(client.stdout.readline())["position"]
                server.process.kill()
                client.kill()
            print(f"the server was killed after position {reached}")

        with serve(binary, model, Path(state)) as server:
            position = json.loads(subprocess.check_output(server.infer("--steps", 0)))["position"]
            print(f"another server goes on from position {position}")
            rest = ["--expect-position", position, "--steps", steps - position, "--sequence-end"]
            subprocess.run(server.infer(*common, *rest, "--save", folder / "second.zarr"), check=True)


def plot(folder: Path) -> Path:
    first, second = (xarray.open_zarr(folder / name).isel(row=0) for name in ("first.zarr", "second.zarr"))
    restart = first.attrs["position"]
    run = xarray.concat([first, second.assign_coords(step=second["step"] + restart)], "step")

    figure = Figure(figsize=(10, 6), layout="constrained")
    panels = figure.subplot_mosaic([list(QUANTILES), ["town"] * 3])
    side = run["density:q0.5"].shape[-1]
    town = side // 2, side // 2
    for name, title in QUANTILES.items():
        image = panels[name].imshow(
            run[name][-1], vmin=0, vmax=float(run["density:q0.9"][-1].max()), cmap="magma_r"
        )
        panels[name].plot(*town, "o", color="tab:blue")
        panels[name].set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, ax=panels[name], label="smoke at the last step")

    low, median, high = (run[name].values[(..., *town)] for name in QUANTILES)
    chart = panels["town"]
    chart.fill_between(run["step"], low, high, alpha=0.3, label="10th to 90th percentile")
    chart.plot(run["step"], median, label="median")
    chart.axvline(restart, color="grey", linestyle=":", label="another server takes over")
    chart.set(xlabel="step", ylabel="smoke at the blue dot")
    chart.legend(loc="upper left")
    figure.savefig(folder / "smoke.png")
    return folder / "smoke.png"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the folder that export.py wrote")
    parser.add_argument("folder", type=Path, help="where to write the results")
    parser.add_argument(
        "--binary", type=Path, default=Path("target/release/stepserve"), help="default: %(default)s"
    )
    parser.add_argument("--members", type=int, default=50, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=600, help="default: %(default)s")
    args = parser.parse_args()
    if args.members < 1 or args.steps < 2:
        parser.error("expected --members of 1 or more, and --steps of 2 or more")
    if not args.binary.is_file():
        parser.error(f"--binary: there is no file {args.binary}; run `make build`")
    args.folder.mkdir(parents=True, exist_ok=True)
    forecast(args.binary.resolve(), args.model, args.folder, args.members, args.steps)
    print(f"wrote {plot(args.folder)}")


if __name__ == "__main__":
    main()
