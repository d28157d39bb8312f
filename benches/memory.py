"""Measures what trimming and --low-memory cost and gain, and a served loop's memory beside a naive one's.

It rewrites the figures in docs/memory.md and draws docs/flat-memory.svg, in under a minute.
"""

import math
import multiprocessing
import statistics
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil
import torch
from benchlib import ROOT, WORK, report
from benchlib.command_line import run_main
from torch import Tensor, nn

import stepserve

if TYPE_CHECKING:
    from benchlib.server import Server

PAGE, FIGURE = ROOT / "docs/memory.md", ROOT / "docs/flat-memory.svg"
FOLDER = WORK / "frames"
SIDE, WINDOW, MAX_BATCH = 64, 3, 32
STEPS, STRIDE = 2000, 50
ROUNDS = 7
# Longer than --low-memory takes to give back both tensors and messages.
IDLE_SECONDS = 1.2
MIB = 1 << 20


class Predictor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Conv2d(WINDOW, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 1, 3, padding=1),
        )

    def forward(self, frames: Tensor) -> Tensor:
        frame: Tensor = self.layers(frames)
        return frame


def naive_loop() -> list[int]:
    """Resident bytes at every `STRIDE` steps. It runs in a process of its own."""
    model, frames, sizes = Predictor().eval(), torch.ones(1, WINDOW, SIDE, SIDE), []
    for step in range(STEPS + 1):
        frames = torch.cat([frames[:, 1:], model(frames)], 1)
        if step % STRIDE == 0:
            sizes.append(psutil.Process().memory_info().rss)
    return sizes


def serve(*flags: str) -> Any:
    # Not at the top, where gRPC would count towards the naive loop's memory.
    from benchlib import server

    return server.stepserve(FOLDER, FOLDER.name, "--device", "cpu", *flags)


def infer(server: "Server", rows: int, parameters: dict[str, int], **sequence: object) -> float:
    """Returns the seconds that it took. With no rows, it sends no input."""
    import tritonclient.grpc as grpcclient

    frames = np.ones((rows, WINDOW, SIDE, SIDE), np.float32)
    inputs = (
        [grpcclient.InferInput("frames", frames.shape, "FP32").set_data_from_numpy(frames)] if rows else []
    )
    began = time.perf_counter()
    server.client.infer(server.model, inputs, parameters=parameters, **sequence)
    return time.perf_counter() - began


def resident(server: "Server") -> int:
    return int(psutil.Process(server.child.process.pid).memory_info().rss)


def served_loop() -> list[int]:
    with serve() as server:
        infer(server, 1, {}, sequence_id=1, sequence_start=True)
        sizes = [resident(server)]
        for _ in range(STEPS // STRIDE):
            infer(server, 0, {"steps": STRIDE, "every": STRIDE}, sequence_id=1)
            sizes.append(resident(server))
        return sizes


def controls() -> str:
    """Each round is a burst, a pause, and then one step of a full batch."""
    samples, pauses = report.Samples(), []
    with serve() as plain, serve("--admin") as trimmed, serve("--low-memory") as frugal:
        servers = {"Default": plain, "`stepserve trim` in the pause": trimmed, "`--low-memory`": frugal}
        for turn in range(ROUNDS):
            for name, server in report.in_turn(list(servers.items()), turn):
                samples.add("Busy step, ms", name, infer(server, MAX_BATCH, {"steps": 16}) / 16 * 1e3)
            pauses.append(trimmed.ask("trim")["pause_seconds"])
            time.sleep(IDLE_SECONDS)
            for name, server in report.in_turn(list(servers.items()), turn):
                reserved = server.ask("status")["devices"][0]["reserved_bytes"]
                samples.add("Reserved when idle, MiB", name, reserved / MIB)
                samples.add("Resident when idle, MiB", name, resident(server) / MIB)
                samples.add("First step after the pause, ms", name, infer(server, MAX_BATCH, {}) * 1e3)
    measures = [
        "Reserved when idle, MiB",
        "Resident when idle, MiB",
        "First step after the pause, ms",
        "Busy step, ms",
    ]
    rows = [
        [name, *(report.number(samples.medians(measure)[name]) for measure in measures)] for name in servers
    ]
    pause = f"A trim held up steps for {statistics.median(pauses) * 1e3:.1f} ms."
    return (
        f"{report.table(['', *measures], rows)}\n\n{pause} Medians of {ROUNDS} rounds on {report.hardware()}."
    )


def size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / MIB:.0f} MiB"


def draw(naive: Sequence[int], served: Sequence[int]) -> str:
    """Mid-tones on no background, so that it reads on light and dark pages whatever the browser prefers."""
    width, height, left, right, top, bottom = 740, 250, 52, 560, 40, 220
    gibibytes = math.ceil(max(naive) / 2**30)
    grey, parts = "#7d8590", []

    def height_of(count: float) -> float:
        return bottom - (bottom - top) * count / (gibibytes << 30)

    def text(x: float, y: float, words: str, style: str = "") -> None:
        parts.append(f'<text x="{x:.0f}" y="{y:.0f}" {style}>{words}</text>'.replace(" >", ">"))

    text(left, 18, "Resident memory of a model that feeds on its own predictions", 'font-weight="600"')
    for tick in range(gibibytes + 1):
        y = height_of(tick << 30)
        parts.append(f'<path d="M{left} {y:.0f}H{right}" stroke="{grey}" opacity="{0.25 if tick else 0.7}"/>')
        text(left - 8, y + 4, f"{tick} GiB" if tick else "0", 'text-anchor="end"')
    for step in range(0, STEPS + 1, STEPS // 4):
        label = f"{step:,} steps" if step == STEPS else f"{step:,}"
        text(left + (right - left) * step / STEPS, bottom + 19, label, 'text-anchor="middle"')
    for name, sizes, colour in (("Naive PyTorch loop", naive, "#e0622d"), ("stepserve", served, "#1f88e5")):
        across = (right - left) / (len(sizes) - 1)
        points = " ".join(
            f"{left + across * at:.0f},{height_of(count):.1f}" for at, count in enumerate(sizes)
        )
        end = height_of(sizes[-1])
        parts.append(
            f'<polygon points="{left},{bottom} {points} {right},{bottom}" fill="{colour}" opacity=".1"/>'
        )
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2.5"/>')
        parts.append(f'<circle cx="{right}" cy="{end:.1f}" r="4" fill="{colour}"/>')
        text(right + 12, end - 14, name, f'fill="{colour}" font-weight="600" font-size="14"')
        text(right + 12, end + 4, size(sizes[-1]), f'fill="{colour}" font-size="14"')
    title = f"After {STEPS:,} steps a naive loop holds {size(naive[-1])}, and stepserve {size(served[-1])}"
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
            f' role="img" font-family="system-ui, sans-serif" font-size="13" fill="{grey}">',
            f"<title>{title}</title>",
            *parts,
            "</svg>\n",
        ]
    )


def show(section: str, text: str) -> None:
    print(text, flush=True)
    report.publish(section, text, PAGE)


def main() -> int:
    stepserve.export(
        Predictor(),
        torch.ones(1, WINDOW, SIDE, SIDE),
        FOLDER,
        feed={"frames": "frame"},
        inputs={"frames": stepserve.Input(window=0)},
        format="torchscript",
        max_batch=MAX_BATCH,
    )
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        naive = pool.apply(naive_loop)
    served = served_loop()
    FIGURE.write_text(draw(naive, served))
    show(
        "loops",
        f"From step 1 to step {STEPS + 1:,}, the naive loop's process went from {size(naive[0])} to "
        f"{size(naive[-1])}, and the server from {size(served[0])} to {size(served[-1])}.",
    )
    show("controls", controls())
    return 0


if __name__ == "__main__":
    run_main(main)
