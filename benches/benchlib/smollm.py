"""The text workload: SmolLM2, its prompts, and the least time that a machine could take over them."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import tokenizers

from benchlib.limits import Limits

REPOSITORY = "HuggingFaceTB/SmolLM2-135M"
NAME = "SmolLM2-135M"
INSTRUCT = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ["135M", "1.7B"]}

# Their continuations have no near ties, which rounding could break either way.
REAL_PROMPTS = [
    "The days of the week are Monday, Tuesday,",
    "def fibonacci(n):\n    if n == 0:\n        return 0\n    elif n ==",
]
REAL_TOKENS = 10

Tokens = list[int]


@dataclass(frozen=True)
class Case:
    requests: int
    input_tokens: int
    output_tokens: int

    @property
    def kv_tokens(self) -> int:
        """The cache that every engine gets. llama.cpp rounds each sequence's share up to 256."""
        return self.requests * -(-(self.input_tokens + self.output_tokens) // 256) * 256

    def __str__(self) -> str:
        requests = "1 request" if self.requests == 1 else f"{self.requests} at once"
        return f"{requests}, {self.input_tokens:,} in and {self.output_tokens} out"


@dataclass(frozen=True)
class Generation:
    """Times count from handing over the first prompt."""

    tokens: list[Tokens]
    first_token_seconds: float
    seconds: float
    # Until every prompt has been computed. Only llama.cpp's driver does that before it decodes.
    prompts_seconds: float | None = None


@functools.cache
def folder(repository: str = REPOSITORY) -> Path:
    return Path(
        huggingface_hub.snapshot_download(repository, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    )


def config(repository: str) -> Any:
    return json.loads((folder(repository) / "config.json").read_text())


@functools.cache
def tokenizer() -> tokenizers.Tokenizer:
    """Every size has the same one."""
    return tokenizers.Tokenizer.from_file(str(folder() / "tokenizer.json"))


def random_prompts(random: np.random.Generator, case: Case) -> list[Tokens]:
    """They share no prefix worth caching, and skip the special tokens at the start of the vocabulary."""
    ids = random.integers(100, tokenizer().get_vocab_size(), (case.requests, case.input_tokens))
    return [[int(token) for token in prompt] for prompt in ids]


def least_seconds(
    case: Case, limits: Limits, repository: str = REPOSITORY, weights: str = "F16", weight_bytes: int = 0
) -> float:
    """With each step bound by the slower resource. Attention is in float32, over a 16-bit cache.

    Without `weight_bytes`, a weight takes two.
    """
    shape = config(repository)
    layers, hidden = shape["num_hidden_layers"], shape["hidden_size"]
    kv_width = hidden // shape["num_attention_heads"] * shape["num_key_value_heads"]
    body = layers * hidden * (2 * hidden + 2 * kv_width + 3 * shape["intermediate_size"])
    head = hidden * shape["vocab_size"]

    def step(new_tokens: int, context: float) -> float:
        products = 2 * (head + new_tokens * body) / limits.ops_per_second(weights)
        attention = 4 * new_tokens * layers * hidden * context / limits.flops_per_second
        read = (weight_bytes or 2 * (body + head)) + case.requests * 4 * layers * kv_width * context
        return float(max(case.requests * (products + attention), read / limits.bytes_per_second))

    decoding = sum(step(1, case.input_tokens + done) for done in range(1, case.output_tokens))
    return step(case.input_tokens, case.input_tokens / 2) + decoding
