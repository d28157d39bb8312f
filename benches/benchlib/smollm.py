"""The text workload: SmolLM2-135M, its prompts, and the least time that a machine could take over them."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import numpy as np
import tokenizers

from benchlib.limits import Limits

REPOSITORY = "HuggingFaceTB/SmolLM2-135M"
NAME = "SmolLM2-135M"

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


@functools.cache
def folder(repository: str = REPOSITORY) -> Path:
    return Path(
        huggingface_hub.snapshot_download(repository, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    )


@functools.cache
def tokenizer() -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_file(str(folder() / "tokenizer.json"))


def random_prompts(random: np.random.Generator, case: Case) -> list[Tokens]:
    """They share no prefix worth caching, and skip the special tokens at the start of the vocabulary."""
    ids = random.integers(100, tokenizer().get_vocab_size(), (case.requests, case.input_tokens))
    return [[int(token) for token in prompt] for prompt in ids]


def least_seconds(case: Case, limits: Limits) -> float:
    """With float32 arithmetic over 16-bit weights and cache, and each step bound by the slower resource."""
    config = json.loads((folder() / "config.json").read_text())
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    kv_width = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    body = layers * hidden * (2 * hidden + 2 * kv_width + 3 * config["intermediate_size"])
    head = hidden * config["vocab_size"]

    def step(new_tokens: int, context: float) -> float:
        flops = case.requests * (2 * head + new_tokens * (2 * body + 4 * layers * hidden * context))
        read = 2 * (body + head) + case.requests * 4 * layers * kv_width * context
        return float(max(flops / limits.flops_per_second, read / limits.bytes_per_second))

    decoding = sum(step(1, case.input_tokens + done) for done in range(1, case.output_tokens))
    return step(case.input_tokens, case.input_tokens / 2) + decoding
