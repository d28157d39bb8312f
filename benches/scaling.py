"""Checks that the server's time and memory grow no faster than the work, in eight dimensions.

It rewrites the table in docs/limits.md, and exits with 1 if one grows faster. It takes about a minute.
Name some dimensions, such as `rows`, to run only those and leave the page alone.
"""

import asyncio
import resource
import sys
import tempfile
import time
import warnings
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grpc
import torch
from benchlib import ROOT, WORK, BenchError, report
from benchlib.command_line import run_main
from benchlib.server import Server, stepserve
from torch import Tensor, nn
from tritonclient.grpc import service_pb2, service_pb2_grpc

PAGE = ROOT / "docs/limits.md"
FOLDER = WORK / "scaling"
MIB = 1 << 20
FACTOR = 10
# Ten times the work may cost twice that, since it falls out of the caches. Quadratic cost would be 100 times.
MOST_GROWTH = 2 * FACTOR
# The allocators take memory from the system in pieces, so less than this says nothing.
LEAST_BYTES = MIB
ATTEMPTS = 3
QUEUED_VALUES = 8192
FLAGS = ("--device", "cpu", "--threads", 1, "--max-queue", "1GiB")

MODELS = {
    "echo": 'input = [{ name = "x", dtype = "float32", shape = [-1], max_shape = [100_000_000] }]\n'
    'output = [{ name = "y", dtype = "float32", shape = [-1] }]',
    "count": 'max_batch = 64\ninput = [{ name = "x", dtype = "float32", shape = [4], feed = "y" }]\n'
    'output = [{ name = "y", dtype = "float32", shape = [4] }]',
    "single": "max_sequences = 1\n"
    f'input = [{{ name = "x", dtype = "float32", shape = [{QUEUED_VALUES}], feed = "y" }}]\n'
    f'output = [{{ name = "y", dtype = "float32", shape = [{QUEUED_VALUES}] }}]',
}


class Increment(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x + 1


def write_models() -> None:
    warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")
    for name, tensors in MODELS.items():
        (FOLDER / name).mkdir(parents=True, exist_ok=True)
        torch.jit.script(Increment()).save(str(FOLDER / name / "model.pt"))
        (FOLDER / name / "model.toml").write_text(f'program = "model.pt"\n{tensors}\n')


def request(model: str, rows: int, values: int, **parameters: int) -> Any:
    message = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=[bytes(4 * rows * values)])
    message.inputs.add(name="x", datatype="FP32", shape=[rows, values])
    for name, value in parameters.items():
        message.parameters[name].int64_param = value
    return message


def connect(server: Server) -> grpc.aio.Channel:
    """A connection of its own, which takes little of a stream that is not being read."""
    options = [
        ("grpc.max_receive_message_length", -1),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.http2.bdp_probe", 0),
    ]
    return grpc.aio.insecure_channel(server.target, options)


def stub(channel: grpc.aio.Channel) -> Any:
    return service_pb2_grpc.GRPCInferenceServiceStub(channel)


async def read(stream: Any) -> None:
    if error := (await stream.read()).error_message:
        raise BenchError(f"a request failed: {error}")


async def repeat(server: Server, message: Any, times: int) -> None:
    async with connect(server) as channel:
        for _ in range(times):
            await stub(channel).ModelInfer(message)


async def message_size(server: Server, mebibytes: int) -> None:
    # Once, so that both sizes pay for new pages: the allocator would reuse only the smaller one's.
    await repeat(server, request("echo", 1, mebibytes * MIB // 4), 1)


async def rows(server: Server, count: int) -> None:
    await repeat(server, request("count", count, 4, steps=4), 1)


async def steps(server: Server, count: int) -> None:
    await repeat(server, request("count", 1, 4, steps=count), 1)


async def parameters(server: Server, count: int) -> None:
    await repeat(server, request("count", 1, 4, **{f"key{index}": index for index in range(count)}), 20)


async def streams(server: Server, count: int) -> None:
    async with connect(server) as channel:
        opened = [stub(channel).ModelStreamInfer() for _ in range(count)]
        await asyncio.gather(*(stream.write(request("count", 1, 4)) for stream in opened))
        await asyncio.gather(*map(read, opened))


async def connections(server: Server, count: int) -> None:
    channels = [connect(server) for _ in range(count)]
    for channel in channels:
        await stub(channel).ModelInfer(request("count", 1, 4))
    await asyncio.gather(*(channel.close() for channel in channels))


def waiting_requests(server: Server) -> int:
    return sum(model["requests_waiting"] for model in server.ask("status")["models"])


async def queued_bytes(server: Server, mebibytes: int) -> None:
    """Requests wait behind a rollout that holds the model's only row, and is paused since nobody reads it."""
    count = mebibytes * MIB // (4 * QUEUED_VALUES)
    async with connect(server) as unread, connect(server) as channel:
        blocker, stream = stub(unread).ModelStreamInfer(), stub(channel).ModelStreamInfer()
        await blocker.write(request("single", 1, QUEUED_VALUES, steps=1_000_000))
        await read(blocker)
        for _ in range(count):
            await stream.write(request("single", 1, QUEUED_VALUES, steps=2, every=2))
        while waiting_requests(server) < count:
            await asyncio.sleep(0.05)
        blocker.cancel()
        for _ in range(count):
            await read(stream)


@dataclass(frozen=True)
class Dimension:
    label: str
    usual: int
    work: Callable[[Server, int], Awaitable[None]]
    records: bool = False


DIMENSIONS = {
    "message": Dimension("A message, in MiB", 4, message_size),
    "rows": Dimension("Rows in a request", 10_000, rows),
    "steps": Dimension("Steps in a request", 5_000, steps),
    "parameters": Dimension("Parameters in a request", 2_000, parameters),
    "streams": Dimension("Streams on a connection", 400, streams),
    "connections": Dimension("Connections", 200, connections),
    "queue": Dimension("Queued inputs, in MiB", 10, queued_bytes),
    "record": Dimension("A record, in MiB", 4, message_size, records=True),
}


@dataclass(frozen=True)
class Cost:
    cpu_seconds: float
    peak_bytes: int


def settled_cpu_seconds(pid: int) -> float:
    """Waits out what follows an answer, such as freeing and recording."""
    # What clock_getcpuclockid gives on Linux. psutil counts only in ticks of 10 ms.
    clock = ~pid << 3 | 2
    while True:
        before = time.clock_gettime(clock)
        time.sleep(0.11)
        if (now := time.clock_gettime(clock)) - before < 0.002:
            return now


def measure(dimension: Dimension, size: int) -> Cost:
    """In a new server, since one that had grown already would hide the growth."""
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        flags = ("--record", f"{scratch}/run.mcap") if dimension.records else ()
        # It loads in the order of the names, and `single` is the last.
        with stepserve(FOLDER, "single", *FLAGS, *flags, name="scaling") as server:
            pid = server.child.process.pid
            asyncio.run(repeat(server, request("count", 1, 4), 3))
            cpu_before = settled_cpu_seconds(pid)
            server.child.reset_peak()
            bytes_before = server.child.peak_resident_bytes()
            asyncio.run(asyncio.wait_for(dimension.work(server, size), 60))
            cpu_seconds = settled_cpu_seconds(pid) - cpu_before
            return Cost(cpu_seconds, server.child.peak_resident_bytes() - bytes_before)


def compare(dimension: Dimension) -> tuple[list[str], bool]:
    """Its row of the table, and whether it grew too fast at every attempt."""
    for _ in range(ATTEMPTS):
        usual, large = (measure(dimension, size) for size in (dimension.usual, FACTOR * dimension.usual))
        ratios = large.cpu_seconds / usual.cpu_seconds, large.peak_bytes / max(usual.peak_bytes, LEAST_BYTES)
        if max(ratios) <= MOST_GROWTH:
            break
    cpu, memory = (f"{ratio:.1f}" if ratio <= MOST_GROWTH else f"**{ratio:.1f}**" for ratio in ratios)
    row = [
        dimension.label,
        f"{dimension.usual:,} → {FACTOR * dimension.usual:,}",
        " → ".join(report.number(cost.cpu_seconds * 1e3) for cost in (usual, large)),
        cpu,
        " → ".join(report.number(cost.peak_bytes / MIB) for cost in (usual, large)),
        memory,
    ]
    print(f"  {', '.join(row)}", file=sys.stderr)
    return row, max(ratios) > MOST_GROWTH


def main() -> int:
    chosen = sys.argv[1:]
    if unknown := set(chosen) - DIMENSIONS.keys():
        raise BenchError(f"unknown dimension {unknown.pop()}: expected one of {', '.join(DIMENSIONS)}")
    # The server inherits it, and each side holds a file for each connection.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    write_models()
    results = [compare(DIMENSIONS[name]) for name in chosen or DIMENSIONS]
    header = ["Work", "Size", "CPU time, ms", "Ratio", "Peak growth, MiB", "Ratio"]
    table = report.table(header, [row for row, _ in results])
    text = f"{table}\n\nMeasured on {report.hardware()}."
    print(text, flush=True)
    if not chosen:
        report.publish("scaling", text, PAGE)
    return int(any(too_fast for _, too_fast in results))


if __name__ == "__main__":
    run_main(main)
