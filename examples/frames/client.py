"""Drops a stone in each pond, and draws the first pond's frames as the server streams them."""

import argparse
import math
import queue
from collections.abc import Iterator

import numpy as np
import tritonclient.grpc as triton
from numpy.typing import NDArray

Array = NDArray[np.float32]


def stream_frames(
    client: triton.InferenceServerClient, model: str, frames: Array, steps: int, every: int
) -> Iterator[tuple[int, Array]]:
    """Rolls out from `frames`, which is [3, 1, side, side] with the oldest first. Yields steps and frames.

    With a leading axis of rows, each row is a pond of its own, and the frames have that axis too.
    """
    rows = frames if frames.ndim == 5 else frames[None]
    first = triton.InferInput("frames", list(rows.shape), "FP32").set_data_from_numpy(rows)
    answers: queue.Queue[tuple[triton.InferResult, Exception | None]] = queue.Queue()
    client.start_stream(lambda result, error: answers.put((result, error)))
    try:
        client.async_stream_infer(model, [first], parameters={"steps": steps, "every": every})
        while True:
            result, error = answers.get()
            if error is not None:
                raise error
            parameters = result.get_response().parameters
            frame = result.as_numpy("frame")
            yield parameters["step"].int64_param, frame if frames.ndim == 5 else frame[0]
            if parameters["triton_final_response"].bool_param:
                return
    finally:
        client.stop_stream(cancel_requests=True)


def splash(rows: int, side: int) -> Array:
    """Each row's stone falls a little further to the right."""
    y, x = np.mgrid[:side, :side] * (32 / side)
    ponds = np.stack([np.exp(-((x - (12 + 2 * row) % 32) ** 2 + (y - 14) ** 2) / 6) for row in range(rows)])
    ponds[ponds < 1e-12] = 0  # Smaller values soon become subnormal, and CPUs are very slow with those.
    return np.broadcast_to(ponds[:, None, None], (rows, 3, 1, side, side)).astype(np.float32)


def draw(frame: Array) -> str:
    stride = math.ceil(frame.shape[-1] / 64)
    heights = np.abs(frame[0, :: 2 * stride, ::stride])  # A character is twice as tall as it is wide.
    shades = np.rint(9 * heights / heights.max()).astype(int)
    return "\n".join("".join(" .:-=+*#%@"[shade] for shade in row) for row in shades)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="127.0.0.1:8001")
    parser.add_argument("--model", default="frames")
    parser.add_argument("--side", type=int, default=32, help="as given to export.py (default: %(default)s)")
    parser.add_argument("--rows", type=int, default=1, help="how many ponds (default: %(default)s)")
    args = parser.parse_args()
    if min(args.side, args.rows) < 1:
        parser.error("--side and --rows must be 1 or more")
    # A wave moves less than a pixel a step, so a larger pond takes more steps to cross.
    every = math.ceil(12 * args.side / 32)
    first = splash(args.rows, args.side)
    with triton.InferenceServerClient(args.target) as client:
        for step, frames in stream_frames(client, args.model, first, steps=3 * every, every=every):
            print(f"step {step}\n{draw(frames[0])}\n")


if __name__ == "__main__":
    main()
