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
FULL, SLIDING = "full_attention", "sliding_attention"
GEMMA = {"head_dim": 16, "sliding_window": 19, "query_pre_attn_scalar": 9}
# Low enough to change the results of so small a model.
GEMMA_2 = {**GEMMA, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.5}
GEMMA_2_UNCAPPED = {**GEMMA, "attn_logit_softcapping": None, "final_logit_softcapping": None}
LINEAR = {"rope_type": "linear", "factor": 8.0}
GEMMA_3 = {
    **GEMMA,
    "layer_types": [SLIDING, FULL, SLIDING],
    "rope_parameters": {
        FULL: {**LINEAR, "rope_theta": 900.0},
        SLIDING: {"rope_type": "default", "rope_theta": 50.0},
    },
    "final_logit_softcapping": 2.5,
}
OLD_GEMMA_3 = {
    **GEMMA,
    "sliding_window_pattern": 2,
    "rope_theta": 900.0,
    "rope_local_base_freq": 50.0,
    "rope_scaling": LINEAR,
}
FACTORS = {"short_factor": [1.0, 1.1, 1.5, 2.0, 2.5, 3.0], "long_factor": [9.0] * 6}
LONGROPE = {"original_max_position_embeddings": 128, "rope_scaling": {"type": "longrope", **FACTORS}}
PHI_4_MINI = {**LONGROPE, "hidden_size": 64, "partial_rotary_factor": 0.75, "tie_word_embeddings": True}
FIRST_PHI_3 = {**LONGROPE, "rope_scaling": {"type": "yarn", "attention_factor": 1.4, **FACTORS}}
SLIDING_SMOLLM_3 = {"no_rope_layers": [0, 1, 0], "use_sliding_window": True, "sliding_window": 9}
GRANITE = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.22,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
# transformers saves every option, in its newest spelling. A case named `as-written` has only the options
# given here, so that both sides must read old spellings and supply defaults.
CASES = {
    "gemma2": ("gemma2", torch.bfloat16, GEMMA_2),
    "gemma2-uncapped": ("gemma2", torch.float32, {**GEMMA_2_UNCAPPED, "attention_bias": True}),
    "gemma2-as-written": ("gemma2", torch.float32, {"sliding_window": 9, "num_hidden_layers": 2}),
    "gemma3": ("gemma3_text", torch.bfloat16, GEMMA_3),
    "gemma3-old-as-written": ("gemma3_text", torch.float32, OLD_GEMMA_3),
    "gemma3-as-written": ("gemma3_text", torch.float32, {**GEMMA, "num_hidden_layers": 6}),
    "gpt2": ("gpt2", torch.float32, {}),
    "gpt2-f16": ("gpt2", torch.float16, {}),
    "gpt2-erf": ("gpt2", torch.float32, {"activation_function": "gelu"}),
    "granite": ("granite", torch.bfloat16, GRANITE),
    "granite-as-written": (
        "granite",
        torch.float32,
        {"head_dim": 4, "attention_bias": True, "mlp_bias": True},
    ),
    "llama-2": ("llama", torch.float16, {"num_key_value_heads": 4}),
    "llama-3": ("llama", torch.bfloat16, {"rope_parameters": LLAMA_3_ROPE, "tie_word_embeddings": True}),
    "llama-biased": ("llama", torch.float32, {"attention_bias": True, "mlp_bias": True}),
    "llama-tied-in-name": ("llama", torch.float32, {}),
    "llama-yarn": ("llama", torch.float32, {"rope_parameters": TUNED_YARN}),
    "mistral-sliding": ("mistral", torch.bfloat16, {"sliding_window": 19}),
    "phi3-sliding": ("phi3", torch.bfloat16, {"sliding_window": 19}),
    "phi3-first-as-written": ("phi3", torch.float32, FIRST_PHI_3),
    "phi4-mini": ("phi3", torch.bfloat16, PHI_4_MINI),
    "phi4-mini-as-written": ("phi3", torch.float16, PHI_4_MINI),
    "qwen2": ("qwen2", torch.bfloat16, {}),
    "qwen2-sliding": ("qwen2", torch.float32, PARTLY_SLIDING),
    "qwen3-sharded": ("qwen3", torch.bfloat16, {"head_dim": 24}),
    "qwen3-yarn": ("qwen3", torch.bfloat16, {"head_dim": 24, "rope_parameters": YARN}),
    "smollm3-sliding": ("smollm3", torch.bfloat16, SLIDING_SMOLLM_3),
    "smollm3-as-written": ("smollm3", torch.float32, {"num_hidden_layers": 5}),
}


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    for name, (model_type, dtype, options) in CASES.items():
        options = {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 1, **options}
        model = folders.random_model(model_type, **options)
        model.to(dtype).save_pretrained(root / name, max_shard_size="30KB" if "sharded" in name else "1GB")
        if name.endswith("as-written"):
            (root / name / "config.json").write_text(json.dumps(folders.tiny_config(model_type, **options)))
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
    # Only eager attention applies a soft cap.
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        families / name, dtype=torch.float32, attn_implementation="eager"
    )
    prompts = [some_ids(length, length, VOCAB_SIZE) for length in (1, 16, 37, 90)]
    answers = complete_all(client, name, prompts, {**GREEDY, "max_tokens": 20, "logprobs": VOCAB_SIZE})
    for prompt, answer in zip(prompts, answers, strict=True):
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + answer.tokens])).logits[0, len(prompt) - 1 : -1]
        got = [[step[str(id)]["logprob"] for id in range(VOCAB_SIZE)] for step in answer["logprobs"]]
        torch.testing.assert_close(torch.tensor(got), logits.log_softmax(-1), atol=TOLERANCE[backend], rtol=0)
