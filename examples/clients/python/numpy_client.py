"""The four kinds of request, with the `stepserve` package: python numpy_client.py [HOST:PORT]"""

import sys

import numpy as np

import stepserve


def show(label: str, result: stepserve.Result) -> None:
    print(f"{label}:", *(f"{value:.2f}" for value in result["average"][0]))


def main(target: str = "127.0.0.1:8001") -> None:
    with stepserve.Client(target) as client:
        inputs = {"reading": np.array([[8, 16]], np.float32)}
        show("unary", client.step("smooth", inputs))

        for result in client.stream("smooth", inputs, steps=3):
            show(f"rollout step {result.step}", result)

        with client.sequence("smooth") as sequence:
            for reading in ([8, 16], [0, 4], [3, -6]):
                result = sequence.step({"reading": np.array([reading], np.float32)})
                show(f"sequence position {sequence.position}", result)

        # An empty name means the server's only language model.
        print("text: ", end="")
        for token in client.generate("", "Once upon a time", max_tokens=16, temperature=0):
            print(token.text, end="", flush=True)
        print()


if __name__ == "__main__":
    main(*sys.argv[1:])
