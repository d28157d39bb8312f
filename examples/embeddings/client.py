"""Ranks sentences by their likeness to a question. The server pads the requests so that they batch."""

import argparse
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tritonclient.grpc as triton
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

QUESTION = "What will the weather be like tomorrow?"
SENTENCES = [
    "The cat is asleep on the sofa.",
    "Expect heavy rain and strong winds on Tuesday.",
    "Shares fell after the company warned that its profits for the year would be lower than expected.",
]


def embed(client: triton.InferenceServerClient, model: str, texts: Sequence[str]) -> NDArray[np.float32]:
    """A vector of unit length for each text."""
    tokenizer = Tokenizer.from_file(
        hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "tokenizer.json")
    )
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)

    def embed_one(text: str) -> triton.InferResult:
        ids = np.array([tokenizer.encode(text).ids], dtype=np.int64)
        request = triton.InferInput("input_ids", list(ids.shape), "INT64").set_data_from_numpy(ids)
        return client.infer(model, [request])

    with ThreadPoolExecutor() as pool:
        return np.concatenate([result.as_numpy("embedding") for result in pool.map(embed_one, texts)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="127.0.0.1:8001")
    parser.add_argument("--model", default="embeddings")
    args = parser.parse_args()
    with triton.InferenceServerClient(args.target) as client:
        vectors = embed(client, args.model, [QUESTION, *SENTENCES])
    print(QUESTION)
    for likeness, sentence in sorted(zip(vectors[1:] @ vectors[0], SENTENCES, strict=True), reverse=True):
        print(f"{likeness:6.2f}  {sentence}")


if __name__ == "__main__":
    main()
