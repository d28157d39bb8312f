"""Rollouts beside processes that want the same cores: the default threads against fixed settings."""

import contextlib
import os
import statistics
import sys
import time

import numpy as np
import tritonclient.grpc as grpcclient
from benchlib import CORES, gru
from benchlib.process import launch
from benchlib.server import Server, stepserve

# A server that is given a spin count keeps to it, and to its count of threads.
SETTINGS: dict[str, dict[str, str]] = {
    "Default": {},
    "One thread": {"STEPSERVE_THREADS": "1"},
    **{f"{count:,} spins": {"GOMP_SPINCOUNT": str(count)} for count in (0, 1_000, 300_000)},
}
NEIGHBOURS = sorted({0, 1, CORES})
ROWS = (gru.BATCH, 1)
ROUNDS = 7
SECONDS = 0.4
STEPS = 100


def steps_per_second(server: Server, rows: int) -> float:
    x = grpcclient.InferInput("x", [rows, 64], "FP32")
    x.set_data_from_numpy(np.ones(x.shape(), np.float32))
    began, requests = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < SECONDS:
        server.client.infer(gru.NAME, [x], parameters={"steps": STEPS, "every": STEPS})
        requests += 1
    return requests * STEPS * rows / seconds


def main() -> None:
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY", "STEPSERVE_THREADS"):
        os.environ.pop(name, None)
    print("| Busy neighbours | Rows |", " | ".join(SETTINGS), "|")
    print("|---" * (2 + len(SETTINGS)) + "|")
    with contextlib.ExitStack() as held:
        servers = [
            held.enter_context(stepserve(gru.folder(), gru.NAME, name=f"threads-{index}", env=variables))
            for index, variables in enumerate(SETTINGS.values())
        ]
        for count in NEIGHBOURS:
            with contextlib.ExitStack() as neighbours:
                for _ in range(count):
                    neighbours.enter_context(launch("neighbour", [sys.executable, "-c", "while True: pass"]))
                for rows in ROWS:
                    rounds = [[steps_per_second(server, rows) for server in servers] for _ in range(ROUNDS)]
                    medians = [f"{statistics.median(rates):,.0f}" for rates in zip(*rounds, strict=True)]
                    print(f"| {count} | {rows} |", " | ".join(medians), "|", flush=True)


if __name__ == "__main__":
    main()
