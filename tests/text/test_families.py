"""Every family's logits against transformers in float32, on both back ends."""

import json

import pytest
import torch
import transformers
from harness import Server

from text import folders
from text.calls import GREEDY, complete_all, some_ids

# Few enough for `logprobs` to report them all.
VOCAB_SIZE = 97
# The largest difference in any log-probability. The tuned back end keeps keys and values in f16.
TOLERANCE = {"tuned": 1e-2, "portable": 1e-4}

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 256}
TUNED_YARN = {**YARN, "beta_fast": 16, "beta_slow": 2, "truncate": False, "mscale": 2, "mscale_all_dim": 0.5}
PARTLY_SLIDING = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
CASES = {
    "gpt2": ("gpt2", torch.float32, {}),
    "gpt2-f16": ("gpt2", torch.float16, {}),
    "gpt2-erf": ("gpt2", torch.float32, {"activation_function": "gelu"}),
    "llama-2": ("llama", torch.float16, {"num_key_value_heads": 4}),
    "llama-3": ("llama", torch.bfloat16, {"rope_parameters": LLAMA_3_ROPE, "tie_word_embeddings": True}),
    "llama-biased": ("llama", torch.float32, {"attention_bias": True, "mlp_bias": True}),
    "llama-tied-in-name": ("llama", torch.float32, {}),
    "llama-yarn": ("llama", torch.float32, {"rope_parameters": TUNED_YARN}),
    "mistral-sliding": ("mistral", torch.bfloat16, {"sliding_window": 19}),
    "qwen2": ("qwen2", torch.bfloat16, {}),
    "qwen2-sliding": ("qwen2", torch.float32, PARTLY_SLIDING),
    "qwen3-sharded": ("qwen3", torch.bfloat16, {"head_dim": 24}),
    "qwen3-yarn": ("qwen3", torch.bfloat16, {"head_dim": 24, "rope_parameters": YARN}),
}


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    for name, (model_type, dtype, options) in CASES.items():
        model = folders.random_model(
            model_type, vocab_size=VOCAB_SIZE, bos_token_id=0, eos_token_id=1, **options
        )
        model.to(dtype).save_pretrained(root / name, max_shard_size="30KB" if "sharded" in name else "1GB")
        folders.write_tokenizer(root / name)
    config = root / "llama-tied-in-name/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    assert len(list(root.glob("qwen3-sharded/*.safetensors"))) > 1
    return root


@pytest.fixture(scope="module", params=TOLERANCE)
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def server(families, backend):
    with Server(
        families, args=["--device", "cpu", "--backend", backend, "--step-tokens", 24, "--threads", 1]
    ) as server:
        assert {record["backend"] for record in server.log if record["message"] == "loaded"} == {backend}
        yield server


@pytest.mark.parametrize("name", CASES)
def test_log_probabilities_match_transformers(families, backend, client, name):
    reference = transformers.AutoModelForCausalLM.from_pretrained(families / name, dtype=torch.float32)
    prompts = [some_ids(length, length, VOCAB_SIZE) for length in (1, 16, 37, 90)]
    answers = complete_all(client, name, prompts, {**GREEDY, "max_tokens": 20, "logprobs": VOCAB_SIZE})
    for prompt, answer in zip(prompts, answers, strict=True):
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + answer.tokens])).logits[0, len(prompt) - 1 : -1]
        got = [[step[str(id)]["logprob"] for id in range(VOCAB_SIZE)] for step in answer["logprobs"]]
        torch.testing.assert_close(torch.tensor(got), logits.log_softmax(-1), atol=TOLERANCE[backend], rtol=0)
