"""Finds llama.cpp's best settings for a file and a workload, by trying them."""

import dataclasses
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchlib import llama_cpp, smollm
from benchlib.llama_cpp import Settings
from benchlib.smollm import Case
from benchlib.text_rounds import describe

# Every layer costs the same, so a few rank the settings in a fraction of the time.
_LAYERS = {"135M": 6, "1.7B": 2}
_DECODING_STEPS = 12
# A trial is repeated until it has taken this long.
_LEAST_SECONDS = 0.7
# A smaller gain is as likely to be noise, and to hide a loss.
_MARGIN = 1.02

_CHANGES: list[dict[str, Any]] = [{"flash_attention": False}, {"repack": False}, {"mmap": False}]
# These can't affect one short request.
_BATCH_CHANGES: list[dict[str, Any]] = [
    {"unified_kv": True},
    {"batch": 128, "ubatch": 128},
    {"batch": 2048, "ubatch": 2048},
]


def fastest_settings(size: str, weights: str, case: Case) -> Settings:
    """Starts from the usual best, tries one change at a time, and keeps those that gain."""
    model = llama_cpp.first_layers(smollm.INSTRUCT[size], weights, _LAYERS[size])
    best = Settings()
    best_seconds = _trial(model, case, best)
    for change in _CHANGES + (_BATCH_CHANGES if case.requests > 1 else []):
        candidate = dataclasses.replace(best, **change)
        seconds = _trial(model, case, candidate)
        if seconds * _MARGIN < best_seconds:
            # Noise only ever adds time, so the loser may just have been unlucky.
            best_seconds = min(best_seconds, _trial(model, case, best))
        if seconds * _MARGIN < best_seconds:
            best, best_seconds = candidate, seconds
    return best


def _trial(model: Path, case: Case, settings: Settings) -> float:
    """The seconds that `case` would take, from its whole prompts and its first steps of decoding."""
    prompts = smollm.random_prompts(np.random.default_rng(0), case)
    estimates, spent = [], 0.0
    with llama_cpp.start(model, case, settings) as engine:
        engine.generate([prompt[:2] for prompt in prompts], 2)
        while spent < _LEAST_SECONDS:
            generation = engine.generate(prompts, 1 + _DECODING_STEPS)
            assert generation.prompts_seconds is not None
            step = (generation.seconds - generation.prompts_seconds) / _DECODING_STEPS
            estimates.append(generation.prompts_seconds + step * (case.output_tokens - 1))
            spent += generation.seconds
    print(f"  trial of {describe(settings)}: {min(estimates):.3f} s", file=sys.stderr)
    return min(estimates)


def bytes_saved_by_other_loading(model: Path, case: Case, settings: Settings) -> int:
    """How much less is resident with `mmap` the other way, or 0. Only the weights' share differs."""

    def loaded_bytes(mmap: bool) -> int:
        with llama_cpp.start(model, case, dataclasses.replace(settings, mmap=mmap)) as engine:
            engine.generate([[0]], 1)
            return engine.child.resident_bytes()

    return max(0, loaded_bytes(settings.mmap) - loaded_bytes(not settings.mmap))
