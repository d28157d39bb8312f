"""Holds a server at twice its capacity, among faults. docs/testing.md says when it exits with 1."""

import argparse
import asyncio
import contextlib
import math
import os
import random
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

# As in tests/conftest.py: gRPC's fork handlers can hang a child.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# It measures speed, so it runs the binary that users get.
os.environ.setdefault("STEPSERVE_BINARY", str(Path(__file__).parents[2] / "target/release/stepserve"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.append(str(Path(__file__).resolve().parents[2] / "benches"))

from harness import Server, wait_until
from server.gauges import steady

from soak.client import Client, Outcomes, connect
from soak.faults import FaultInjector
from soak.json_client import open_session
from soak.load import Load
from soak.models import draw_cases, write_models
from soak.monitor import Monitor
from soak.report import Figures, conclude

FULL_MINUTES = 30
CLIENTS = (8, 24, 48)
PERIOD_SECONDS = 120
TRIAL_SECONDS = 8
# Above 2, so that it is still twice the peak if the machine speeds up.
OVERLOAD = 2.3
FLAGS = [
    # One core steps, which leaves another for the front end and the clients.
    *("--device", "cpu", "--threads", "1"),
    # Only the tuned back end promises the same bits in any batch.
    *("--backend", "tuned", "--kv-tokens", "1024"),
    *("--memory", "32MiB", "--max-queue", "2MiB", "--admin", "--record-size", "4MiB"),
]
COUNTED_BY_SERVER = {
    "batches out of memory": "stepserve_out_of_memory_total",
    "preemptions": "stepserve_preemptions_total",
    "expired sequences": "stepserve_sequences_expired_total",
}


def say(text):
    print(text, file=sys.stderr, flush=True)


async def overload(load, monitor, figures):
    """The machine's speed drifts, so the peak is measured before, between and after periods of overload."""
    seconds = figures.minutes * 60
    periods = math.ceil(seconds / PERIOD_SECONDS)

    async def trial(clients):
        rate = await load.closed(clients, TRIAL_SECONDS)
        say(f"{clients} clients: {rate:.1f} cases a second")
        return rate

    tried = [(clients, await trial(clients)) for clients in CLIENTS * 2]
    best = max(CLIENTS, key=lambda best: sum(rate for clients, rate in tried if clients == best))
    peaks, rates = [await trial(best)], []
    began, cpu_seconds = time.monotonic(), time.process_time()
    for period in range(periods):
        rates.append(await load.open(OVERLOAD * max(peaks[-3:]), seconds / periods))
        say(f"period {period + 1} of {periods}: {rates[-1][0]:.1f} offered, {rates[-1][1]:.1f} served")
        peaks.append(await trial(best))
    elapsed = time.monotonic() - began
    figures.peak = statistics.mean(peaks)
    figures.offered, figures.served = map(statistics.mean, zip(*rates, strict=True))
    figures.generator_cores = (time.process_time() - cpu_seconds) / elapsed
    figures.middle_resident_bytes, figures.last_resident_bytes = (
        monitor.mean_resident_bytes(began + elapsed * third / 3, began + elapsed * (third + 1) / 3)
        for third in (1, 2)
    )


async def soak(server, monitor, outcomes, figures, seed):
    cases, rng = draw_cases(seed), random.Random(seed)
    async with connect(server.target) as channel, open_session(server.target) as session:
        client = Client(channel, session, outcomes)
        for case in cases:
            await client.run_solo(case)
        figures.baseline_bytes = steady(server.active_bytes)
        load, stop = Load(client, cases, rng), asyncio.Event()
        faults = FaultInjector(server.target, channel, client, load, cases, rng)
        work = asyncio.create_task(overload(load, monitor, figures))
        work.add_done_callback(lambda _: stop.set())
        both = asyncio.gather(work, faults.run(stop))
        while not (await asyncio.wait([both], timeout=1))[0]:
            if server.process.poll() is not None:
                raise SystemExit(f"the server crashed, with the exit code {server.process.returncode}")
        await both


def read_final_figures(server, monitor, figures):
    """Once the clients have gone, and the sequences that they left have had time to expire."""

    def left_over():
        return int(server.metric("stepserve_sequences_active") + server.metric("stepserve_requests_waiting"))

    # If it never settles, the table says so.
    with contextlib.suppress(AssertionError):
        wait_until(lambda: not left_over() and server.active_bytes() == figures.baseline_bytes, "rest", 10)
    figures.left_over, figures.active_bytes = left_over(), server.active_bytes()
    figures.counted_ok = int(server.metric("stepserve_requests_total", outcome="ok"))
    figures.recording = server.metric("stepserve_recording_active") == 1
    figures.crashed = server.process.poll() is not None or "panicked" in server.log_text
    figures.probes, figures.failed_probes = monitor.probes, monitor.failed_probes
    figures.slowest_probe_seconds = monitor.slowest_probe_seconds
    figures.counts["recording files"] = monitor.full_recordings
    for what, metric in COUNTED_BY_SERVER.items():
        figures.counts[what] = int(server.metric(metric))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=FULL_MINUTES, help="of overload (default: 30)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.minutes < 0.1:
        parser.error(f"--minutes: expected at least 0.1, got {options.minutes:g}")
    warnings.filterwarnings("ignore", r".*torch\.jit\.\w+.* (is|are) deprecated")
    outcomes = Outcomes()
    figures = Figures(options.minutes, outcomes.counts)
    with tempfile.TemporaryDirectory(prefix="stepserve-soak-") as folder:
        models, recordings = Path(folder, "models"), Path(folder, "recordings")
        recordings.mkdir()
        write_models(models)
        with Server(models, args=[*FLAGS, "--record", recordings / "traffic.mcap"]) as server:
            with Monitor(server, recordings) as monitor:
                asyncio.run(soak(server, monitor, outcomes, figures, options.seed))
            read_final_figures(server, monitor, figures)
    return conclude(figures, full_run=options.minutes >= FULL_MINUTES)


if __name__ == "__main__":
    sys.exit(main())
