"""Sends readings one at a time, as a sensor would. The LSTM's state stays on the server."""

import argparse
import math
import uuid
from collections.abc import Iterator, Sequence

import numpy as np
import tritonclient.grpc as triton


def predict(client: triton.InferenceServerClient, model: str, readings: Sequence[float]) -> Iterator[float]:
    """Yields, after each reading, the model's guess at the next."""
    sequence_id = str(uuid.uuid4())
    for position, reading in enumerate(readings):
        value = np.array([[reading]], dtype=np.float32)
        result = client.infer(
            model,
            [triton.InferInput("reading", [1, 1], "FP32").set_data_from_numpy(value)],
            sequence_id=sequence_id,
            sequence_start=position == 0,
            sequence_end=position == len(readings) - 1,
            # A request that is sent twice then fails, and does not step twice.
            parameters={"expect_position": position},
        )
        yield result.as_numpy("prediction").item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="127.0.0.1:8001")
    parser.add_argument("--model", default="lstm")
    args = parser.parse_args()
    wave = [math.sin(0.5 * time) for time in range(17)]
    print("reading  predicted next  actual next")
    with triton.InferenceServerClient(args.target) as client:
        for time, prediction in enumerate(predict(client, args.model, wave[:-1])):
            print(f"{wave[time]:7.3f}  {prediction:14.3f}  {wave[time + 1]:11.3f}")


if __name__ == "__main__":
    main()
