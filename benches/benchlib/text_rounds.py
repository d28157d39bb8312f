"""What the benchmarks of language models do with running engines: check that they agree, and time them."""

import dataclasses
import sys
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from benchlib import BenchError, smollm
from benchlib.report import Samples, in_turn
from benchlib.smollm import Case, Tokens
from benchlib.text_engine import TextEngine

OURS, LLAMA = "stepserve", "llama.cpp"
SPEED, FIRST_TOKEN, MEMORY = "Output tokens a second", "Time to first token, ms", "Resident memory, MiB"


def check_agreement(engines: Mapping[str, TextEngine], case: Case, near_tie_nats: float = 0) -> None:
    """Random prompts give nonsense from anyone, so real ones show that all run the same model.

    Engines may part where llama.cpp finds their two tokens within `near_tie_nats` of each other.
    """
    tokenizer = smollm.tokenizer()
    prompts = [tokenizer.encode(text).ids for text in smollm.REAL_PROMPTS[: case.requests]]
    outputs = {name: engine.generate(prompts, smollm.REAL_TOKENS).tokens for name, engine in engines.items()}
    texts = {name: tokenizer.decode_batch(tokens) for name, tokens in outputs.items()}

    def agree(prompt: Tokens, one: Tokens, other: Tokens) -> bool:
        if one == other or not near_tie_nats:
            return one == other
        parting = next(index for index in range(len(one)) if one[index] != other[index])
        shared = prompt + one[:parting]
        a, b = (engines[LLAMA].score([*shared, tokens[parting]], len(shared))[0] for tokens in (one, other))
        print(f"the engines part at token {parting}, by {abs(a - b):.2f} nats", file=sys.stderr)
        return abs(a - b) <= near_tie_nats

    first, *others = outputs.values()
    if not all(all(map(agree, prompts, first, other)) for other in others):
        raise BenchError(f"the engines continue real prompts differently: {texts}")
    print(f"real prompts continue with {next(iter(texts.values()))}", file=sys.stderr)


def time_rounds(
    engines: Mapping[str, TextEngine], case: Case, rounds: int, random: np.random.Generator, samples: Samples
) -> None:
    for turn in range(rounds):
        print(f"{case}: round {turn + 1} of {rounds}", file=sys.stderr)
        prompts = smollm.random_prompts(random, case)
        for name in in_turn(list(engines), turn):
            # The last engine's threads may spin for a while before they sleep.
            time.sleep(0.25)
            generation = engines[name].generate(prompts, case.output_tokens)
            lengths = [len(tokens) for tokens in generation.tokens]
            if lengths != [case.output_tokens] * case.requests:
                raise BenchError(f"{name} made {lengths} tokens, not {case.output_tokens} for each prompt")
            samples.add(f"{SPEED}, {case}", name, sum(lengths) / generation.seconds)
            samples.add(f"{MEMORY}, {case}", name, engines[name].child.resident_bytes() / 2**20)
            if case.requests == 1:
                samples.add(f"{FIRST_TOKEN}, {case}", name, generation.first_token_seconds * 1000)


def describe(settings: Any) -> str:
    """A peer's dataclass of settings."""
    return ", ".join(f"`{key}={value}`".lower() for key, value in dataclasses.asdict(settings).items())
