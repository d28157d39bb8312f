"""Drops a stone in the pond, and draws the frames as the server streams them."""

import argparse
import queue
from collections.abc import Iterator

import numpy as np
import tritonclient.grpc as triton
from numpy.typing import NDArray

Array = NDArray[np.float32]


def stream_frames(
    client: triton.InferenceServerClient, model: str, frames: Array, steps: int, every: int
) -> Iterator[tuple[int, Array]]:
    """Rolls out from `frames`, which is [3, 1, 32, 32] with the oldest first. Yields steps and frames."""
    first = triton.InferInput("frames", [1, *frames.shape], "FP32").set_data_from_numpy(frames[None])
    answers: queue.Queue[tuple[triton.InferResult, Exception | None]] = queue.Queue()
    client.start_stream(lambda result, error: answers.put((result, error)))
    try:
        client.async_stream_infer(model, [first], parameters={"steps": steps, "every": every})
        while True:
            result, error = answers.get()
            if error is not None:
                raise error
            parameters = result.get_response().parameters
            yield parameters["step"].int64_param, result.as_numpy("frame")[0]
            if parameters["triton_final_response"].bool_param:
                return
    finally:
        client.stop_stream(cancel_requests=True)


def splash() -> Array:
    y, x = np.mgrid[:32, :32]
    frame = np.exp(-((x - 12) ** 2 + (y - 14) ** 2) / 6)
    return np.broadcast_to(frame, (3, 1, 32, 32)).astype(np.float32)


def draw(frame: Array) -> str:
    heights = np.abs(frame[0, ::2])  # A character is twice as tall as it is wide.
    shades = np.rint(9 * heights / heights.max()).astype(int)
    return "\n".join("".join(" .:-=+*#%@"[shade] for shade in row) for row in shades)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="127.0.0.1:8001")
    parser.add_argument("--model", default="frames")
    args = parser.parse_args()
    with triton.InferenceServerClient(args.target) as client:
        for step, frame in stream_frames(client, args.model, splash(), steps=36, every=12):
            print(f"step {step}\n{draw(frame)}\n")


if __name__ == "__main__":
    main()
