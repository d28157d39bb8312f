"""Real models, served by their hub names out of the cache that huggingface_hub fills."""

import huggingface_hub
import pytest
import torch
import transformers
from harness import Server
from huggingface_hub.errors import LocalEntryNotFoundError

from text.calls import GREEDY, complete_all

# Rounding may choose either of two tokens whose logits are this close.
NEAR_TIE = 0.02
PROMPTS = [
    "The capital of France is",
    "Once upon a time, in a village by the sea,",
    "def quicksort(items):\n    ",
    "1, 1, 2, 3, 5, 8,",
    "Q: Why do leaves change colour in autumn?\nA:",
    "Der schnellste Weg nach München führt",
    "東京は日本の",
    "I love 🍕 and 🦀, but",
    "SELECT name, COUNT(*) FROM orders",
    "   ",
    "A",
    "The committee met on Tuesday to discuss the budget, the new library and the state of the roads. " * 4,
]


@pytest.fixture(scope="module", params=["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def repository(request):
    files = [
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors",
    ]
    for file in files:
        try:
            huggingface_hub.hf_hub_download(request.param, file, local_files_only=True)
        except LocalEntryNotFoundError:
            huggingface_hub.hf_hub_download(request.param, file)
    return request.param


@pytest.fixture(scope="module")
def reference(repository):
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository, local_files_only=True)
    load = transformers.AutoModelForCausalLM.from_pretrained
    return tokenizer, load(repository, dtype=torch.float32, local_files_only=True)


@pytest.mark.parametrize("backend", ["tuned", "portable"])
def test_64_greedy_tokens_match_transformers(repository, reference, backend):
    tokenizer, model = reference
    env = {"HF_HUB_CACHE": huggingface_hub.constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": 1}
    args = ["--device", "cpu", "--backend", backend, "--kv-tokens", 2048]
    with Server(f"hf:{repository}", args=args, env=env) as server:
        sampling = {**GREEDY, "max_tokens": 64}
        answers = complete_all(server.client(), repository.split("/")[1], PROMPTS, sampling)

    exact = 0
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        ids = tokenizer.encode(prompt)
        assert (answer["num_input_tokens"], len(answer.tokens)) == (len(ids), 64)
        assert answer.text == tokenizer.decode(answer.tokens, True, clean_up_tokenization_spaces=False)
        # One pass over our tokens shows what transformers would have chosen at each of them.
        with torch.no_grad():
            logits = model(torch.tensor([ids + answer.tokens[:-1]]), logits_to_keep=64).logits[0]
        behind = logits.max(-1).values - logits[range(64), answer.tokens]
        assert behind.max() <= NEAR_TIE, prompt
        exact += not behind.any()
    assert exact >= len(PROMPTS) - 2
