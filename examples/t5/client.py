"""Translates with T5. Each prompt is a request of its own, and the server batches their steps."""

import argparse
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tritonclient.grpc as triton
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

PROMPTS = [
    "translate English to German: The house is wonderful.",
    "translate English to French: The train leaves at noon, and we should not miss it.",
    "translate English to Romanian: Thank you very much.",
]


def generate(
    client: triton.InferenceServerClient, model: str, prompt: list[int], steps: int = 128
) -> list[int]:
    """The new tokens, up to the end token or `steps`."""
    ids = np.array([prompt], dtype=np.int64)
    request = triton.InferInput("input_ids", list(ids.shape), "INT64").set_data_from_numpy(ids)
    result = client.infer(model, [request], parameters={"steps": steps})
    tokens: list[int] = result.as_numpy("next_token")[0, : result.as_numpy("steps_run")[0]].tolist()
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--target", default="127.0.0.1:8001")
    parser.add_argument("--model", default="t5")
    args = parser.parse_args()
    tokenizer = Tokenizer.from_file(hf_hub_download("google-t5/t5-small", "tokenizer.json"))
    with triton.InferenceServerClient(args.target) as client, ThreadPoolExecutor() as pool:
        answers = pool.map(
            lambda text: generate(client, args.model, tokenizer.encode(text).ids), args.prompts
        )
        for prompt, tokens in zip(args.prompts, answers, strict=True):
            print(f"{prompt}\n  {tokenizer.decode(tokens)}")


if __name__ == "__main__":
    main()
