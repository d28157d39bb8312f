"""The checks. Each returns what it measured, or raises."""

from collections.abc import Callable
from importlib import util
from pathlib import Path

import torch
from torch import Tensor

from . import benchmarks, programs, text
from .host import MIB, Failed, Host, Server, Skipped, count_captures, expect
from .programs import MAX_BATCH, Forecaster, Hungry, Noisy


def torchscript(host: Host) -> str:
    return _step_model(host, programs.scripted(host))


def aoti(host: Host) -> str:
    return _step_model(host, programs.compiled(host))


def exporter(host: Host) -> str:
    if not util.find_spec("numpy"):
        raise Skipped("stepserve.export needs NumPy")
    with host.serve(programs.exported(host)) as server:
        return _parity(host, server)


def _step_model(host: Host, folder: Path) -> str:
    with host.serve(folder) as server:
        report = f"{_parity(host, server)}; {flat_memory(host, server)}"
        return report if host.server_device == "cpu" else f"{report}; {count_captures(server)} captures"


def _parity(host: Host, server: Server) -> str:
    model, steps, worst = Forecaster().to(host.device), 50, 0.0
    # One row, part of a batch, and more than a batch.
    for rows in (1, 5, MAX_BATCH + 8):
        window, hidden = model.start(rows, host.device)
        served = server.infer({"window": window}, "--steps", steps)["value"]
        eager = model.rollout(window, hidden, steps)
        torch.testing.assert_close(served, eager, rtol=0, atol=1e-4)
        worst = max(worst, float((served - eager).abs().max()))
    return f"within {worst:.0e} of eager PyTorch over {steps} steps"


def flat_memory(host: Host, server: Server, steps: int = 10_000) -> str:
    sequence, parked = ("--sequence-id", 1), ("--sequence-id", 2)
    start = {"window": Forecaster.start(1, host.device)[0]}
    # CUDA's libraries take their workspaces on first use, and a graph its buffers on the second.
    for _ in range(2):
        server.infer(start, "--steps", 10)
    idle = server.active_bytes()
    # A lone sequence would stay in those buffers, and add nothing.
    for each in (parked, sequence):
        server.infer(start, *each, "--sequence-start", "--steps", 10)
    early, resident = server.active_bytes(), server.resident_bytes()
    expect(early > idle, f"two live sequences added nothing to the {idle} active bytes")
    server.infer({}, *sequence, "--steps", steps - 10, "--every", steps)
    late, gained = server.active_bytes(), server.resident_bytes() - resident
    expect(late == early, f"active bytes went from {early} at step 10 to {late} at step {steps}")
    expect(gained < 8 * MIB, f"resident memory grew by {gained} bytes in {steps} steps")
    for each in (sequence, parked):
        server.infer({}, *each, "--sequence-end")
    expect(server.active_bytes() == idle, f"active bytes did not return to {idle} after the sequences")
    return f"{late:,} active bytes at steps 10 and {steps:,}"


def out_of_memory(host: Host) -> str:
    budget, start = 256, torch.arange(16.0) * 100

    def count(mebibytes: int) -> None:
        inputs = {"mebibytes": torch.full([16], mebibytes), "count": start}
        counted = server.infer(inputs, "--steps", 3)["counted"]
        torch.testing.assert_close(counted, start[:, None] + torch.tensor([1, 2, 3]), rtol=0, atol=0)

    with host.serve(programs.scripted(host, Hungry), "--memory", f"{budget}MiB") as server:
        count(0)
        idle = server.active_bytes()
        count(budget // 8)
        misses = int(server.metric("out_of_memory_total"))
        expect(misses > 0, "a batch of twice the budget did not run out of memory")
        try:
            count(2 * budget)
        except Failed as refusal:
            expect("ResourceExhausted" in str(refusal), f"expected ResourceExhausted, got {refusal}")
        else:
            raise Failed("a row of twice the budget was served")
        count(1)
        peak = server.metric("memory_peak_bytes") / MIB
        expect(peak <= budget, f"active bytes peaked at {peak:.0f} MiB, over the budget of {budget} MiB")
        expect(server.active_bytes() == idle, f"active bytes did not return to {idle}")
    return f"{misses} batches split, an impossible row refused, a peak of {peak:.0f} in {budget} MiB"


def graphs(host: Host) -> str:
    if host.server_device == "cpu":
        raise Skipped("only a GPU has graphs")
    return graphs_match(host, programs.scripted(host))


def graphs_match(host: Host, folder: Path, steps: int = 50) -> str:
    values = {}
    for setting in ("off", "auto"):
        with host.serve(folder, "--cuda-graphs", setting) as server:
            starts = [Forecaster.start(rows, host.device)[0] for rows in (1, 5, MAX_BATCH + 8)]
            answers = [server.infer({"window": window}, "--steps", steps)["value"] for window in starts]
            values[setting] = torch.cat(answers)
            captures = count_captures(server) if setting == "auto" else len(server.logged("captured"))
            expect(setting == "auto" or captures == 0, "a step was captured under --cuda-graphs off")
    # A padded batch may get another kernel, which rounds differently.
    torch.testing.assert_close(values["auto"], values["off"], rtol=0, atol=1e-4)
    worst = float((values["auto"] - values["off"]).abs().max())
    return f"{captures} captures, within {worst:.0e} of uncaptured steps over {steps} steps"


def noise(host: Host) -> str:
    if host.server_device == "cpu":
        raise Skipped("there is no GPU to compare with the CPU")
    folder, answers, maker = programs.scripted(host, Noisy), [], "our kernel"
    for device in (host.server_device, "cpu"):
        with host.serve(folder, device=device) as server:
            answers.append(server.infer({"scale": torch.ones(3, 1)}, "--steps", 8, "--seed", 2**62 + 1))
            for record in server.logged("making noise slowly, without the GPU kernel"):
                maker = f"libtorch's operators, since {record.get('cause')}"
    return f"{noise_matches(*answers)}; it was made by {maker}"


def noise_matches(on_gpu: dict[str, Tensor], on_cpu: dict[str, Tensor]) -> str:
    expect(torch.equal(on_gpu["uniform"], on_cpu["uniform"]), "uniform noise differs from the CPU's")
    normal, reference = on_gpu["normal"], on_cpu["normal"]
    expect(
        torch.equal(torch.nextafter(reference, normal), normal), "normal noise differs beyond its last bit"
    )
    differing = int((normal != reference).sum())
    tally = f"{differing} of {normal.numel():,} normal elements differ from the CPU's in their last bit"
    expect(differing <= normal.numel() / 1000, tally)
    return f"uniform noise is the CPU's, and {tally}"


# Those that compile come last, since on a slow host they are the ones that may run out of time.
ALL: dict[str, Callable[[Host], str]] = {
    check.__name__.replace("_", "-"): check
    for check in (
        torchscript,
        graphs,
        noise,
        text.language,
        text.sampling,
        out_of_memory,
        benchmarks.benchmark,
        benchmarks.benchmark_large,
        text.benchmark_text,
        aoti,
        benchmarks.benchmark_aoti,
        exporter,
    )
}
