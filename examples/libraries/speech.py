"""Silero's voice activity detector as a client-driven sequence. It keeps its state in two attributes."""

import argparse
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from silero_vad import load_silero_vad
from torch import Tensor

import stepserve

RATE, CHUNK = 16000, 512


def detect(folder: Path, audio: Tensor) -> NDArray[np.float32]:
    """The probability of speech in each chunk of each stream. `audio` is `[streams, samples]`."""
    model = load_silero_vad()
    stepserve.export(model, (torch.zeros(1, CHUNK), RATE), folder, state=["_state", "_context"])
    with stepserve.serve(folder) as client, client.sequence(folder.name) as sequence:
        return np.hstack([sequence.step({"x": chunk})["output"] for chunk in audio.split(CHUNK, 1)])


def voice(pitch: float) -> Tensor:
    """Half a second of silence, a second of a synthetic "wah-wah", and silence again."""
    time, harmonics = torch.arange(64 * CHUNK) / RATE, torch.arange(1, 30)[:, None]
    mouth = torch.sin(4 * torch.pi * time) ** 2
    formants = (250 + 450 * mouth, 900 + 400 * mouth, 2500)
    gains = sum(1 / (1 + ((harmonics * pitch - formant) / 100) ** 2) for formant in formants) / harmonics
    tone = (gains * torch.sin(2 * torch.pi * harmonics * pitch * (time - 0.08 * time**2))).sum(0)
    return 0.3 * (0.2 + mouth) * tone * ((time > 0.5) & (time < 1.5))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the model, such as models/speech")
    for stream in detect(parser.parse_args().folder, torch.stack([voice(120), voice(210)])):
        print("".join("#" if probability > 0.5 else "." for probability in stream))
