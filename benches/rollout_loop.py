"""The peer of rollouts.py: runs hand-written loops in a process of their own.

Each line of standard input is a request in JSON, and is answered with the seconds that the loop took.
"""

import functools
import itertools
import json
import sys
import time
import warnings

import numpy as np
import numpy.typing as npt
import torch
from benchlib.workloads import SEED, WORKLOADS
from rollout_models import MODELS, Noise, Step
from torch import Tensor

Words = npt.NDArray[np.uint64]

GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@functools.cache
def load(model: str, program: str | None) -> Step:
    """The saved program, or else the eager module."""
    if program is None:
        return MODELS[model].module()
    if program.endswith(".pt2"):
        package: Step = torch._inductor.aoti_load_package(program, run_single_threaded=True)
        return package
    scripted: Step = torch.jit.load(program)
    return scripted


def servers_noise(name: str) -> Noise:
    """The formula of docs/manifest.md, so that a loop with noise can be compared with the server's."""

    def mix(z: Words) -> Words:
        z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return z ^ (z >> np.uint64(31))

    hashed = functools.reduce(
        lambda h, byte: (h ^ byte) * 0x100000001B3 % 2**64, name.encode(), 0xCBF29CE484222325
    )
    positions = itertools.count()

    def like(tensor: Tensor) -> Tensor:
        seeds = np.arange(SEED, SEED + len(tensor), dtype=np.uint64)[:, None]
        keys = mix(mix(mix(seeds + GOLDEN) ^ np.uint64(next(positions))) ^ np.uint64(hashed))
        counters = np.arange(1, tensor[0].numel() + 1, dtype=np.uint64)
        uniform = (mix(keys + counters * GOLDEN) >> np.uint64(11)) / 2**53
        radius, angle = np.sqrt(-2 * np.log(1 - uniform[:, ::2])), 2 * np.pi * uniform[:, 1::2]
        pairs = np.stack([radius * np.cos(angle), radius * np.sin(angle)], -1)
        return torch.from_numpy(pairs).to(tensor.dtype).view_as(tensor)

    return like


def run(workload: str, program: str | None, steps: int, result: str | None) -> float:
    """With `result`, uses the server's noise and saves the last output in that file."""
    chosen = WORKLOADS[workload]
    model, step = MODELS[chosen.model], load(chosen.model, program)
    loop = model.eager_loop if program is None and model.eager_loop else model.loop
    noise = servers_noise("noise") if result else torch.randn_like
    # In a list, so that the loop holds the only reference and can free it after the first step.
    first = [torch.from_numpy(chosen.first()).clone()]
    with torch.inference_mode():
        began = time.perf_counter()
        last = loop(step, first.pop(), steps, noise)
        seconds = time.perf_counter() - began
    if result:
        np.save(result, last.numpy())
    return seconds


if __name__ == "__main__":
    warnings.filterwarnings("ignore", message=".*deprecated")
    # Libraries may print, and only answers belong in the pipe.
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        print(run(**json.loads(line)), file=answers, flush=True)
