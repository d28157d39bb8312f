"""Rollouts beside processes that want the same cores, under several settings of OpenMP's spinning."""

import contextlib
import statistics
import sys
import time

import numpy as np
import tritonclient.grpc as grpcclient
from rig import BINARY, CORES, gru
from rig.process import launch
from rig.server import HOST, Server, free_ports, serve

SPIN_COUNTS = sys.argv[1:] or ["0", "1000", "3000", "10000", "300000"]
NEIGHBOURS = sorted({0, 1, CORES})
ROUNDS = 31
SECONDS = 0.2
STEPS = 100


def stepserve(spin_count: str) -> contextlib.AbstractContextManager[Server]:
    port, metrics = free_ports(2)
    command = [BINARY, "serve", gru.folder(), "--listen", f"{HOST}:{port}", "--metrics", f"{HOST}:{metrics}"]
    return serve(f"spin-{spin_count}", command, port, gru.NAME, {"GOMP_SPINCOUNT": spin_count})


def steps_per_second(server: Server) -> float:
    x = grpcclient.InferInput("x", [gru.BATCH, 64], "FP32")
    x.set_data_from_numpy(np.ones(x.shape(), np.float32))
    began, requests = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < SECONDS:
        server.client.infer(gru.NAME, [x], parameters={"steps": STEPS, "every": STEPS})
        requests += 1
    return requests * STEPS * gru.BATCH / seconds


def main() -> None:
    print("| Busy neighbours |", " | ".join(SPIN_COUNTS), "|")
    with contextlib.ExitStack() as held:
        servers = [held.enter_context(stepserve(spin_count)) for spin_count in SPIN_COUNTS]
        for count in NEIGHBOURS:
            with contextlib.ExitStack() as neighbours:
                for _ in range(count):
                    neighbours.enter_context(launch("neighbour", [sys.executable, "-c", "while True: pass"]))
                rounds = [[steps_per_second(server) for server in servers] for _ in range(ROUNDS)]
            medians = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {count} |", " | ".join(f"{median:,.0f}" for median in medians), "|", flush=True)


if __name__ == "__main__":
    main()
