"""GGUF files and `--quantize`, against transformers in float32 on the weights that `gguf` dequantises."""

import copy

import pytest
import torch
from harness import Server

from text import folders
from text.calls import GREEDY, complete, complete_all, counting, some_ids
from text.gguf_files import Type, convert, random_model
from text.test_batching import together
from text.test_families import LLAMA_3_ROPE, YARN

# The largest difference in any log-probability. The tuned back end keeps keys and values in f16, which adds
# up in a deep model, and rounds what it multiplies by quantised weights to 8 bits.
TOLERANCE = {"portable": 1e-4, "tuned": 1e-2}
COARSE_TOLERANCE = {"portable": 1e-4, "tuned": 0.2}
SAMPLING = {**GREEDY, "max_tokens": 6, "logprobs": 50}
PROMPTS = [some_ids(length, length) for length in (1, 37)]

FLOATS = ["F32", "F16", "BF16"]
QUANTISED = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "Q4_K_M"]
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.5, 2.0, 2.5, 3.0, 3.5],
    "long_factor": [9.0] * 6,
}
GEMMA = {"head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 9}
GEMMA_3_ROPE = {
    "full_attention": LINEAR_ROPE,
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
GRANITE = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
}
FAMILIES = {
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma2-27b": ("gemma2", {**GEMMA, "num_hidden_layers": 46, "width": 16, "query_pre_attn_scalar": 4}),
    "gemma3": ("gemma3_text", {**GEMMA, "num_hidden_layers": 7, "rope_parameters": GEMMA_3_ROPE}),
    "granite": ("granite", GRANITE),
    "phi3": ("phi3", {"sliding_window": 9}),
    "phi3-long": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64}),
    "smollm3": ("smollm3", {"no_rope_layers": [0, 1]}),
    "gpt2": ("gpt2", {}),
    "llama-3": ("llama", {"rope_parameters": LLAMA_3_ROPE, "tie_word_embeddings": True, "head_dim": 32}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}),
    "mistral": ("mistral", {"sliding_window": None, "rope_parameters": LINEAR_ROPE}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 24, "rope_parameters": {**YARN, "beta_fast": 8.0, "beta_slow": 2.0}}),
}
# Keys that the converter does not write, but that llama.cpp reads.
PATTERNS = {"gemma3-period": 2, "gemma3-flags": [True, False]}
ALTERNATING = ("gemma3_text", {**GEMMA, "layer_types": ["sliding_attention", "full_attention"]})
FAMILIES |= dict.fromkeys(PATTERNS, ALTERNATING)


def types(name):
    """Like llama.cpp's, our Q4_K_M has more bits for the values than for the queries and keys."""
    if name != "Q4_K_M":
        return lambda tensor: Type[name]
    finer = ("output.weight", "blk.0.attn_v.weight", "blk.0.ffn_down.weight", "blk.1.ffn_up.weight")
    return lambda tensor: Type.Q6_K if tensor in finer else Type.Q4_K


def quantize_types(flag, model):
    """The types that `--quantize` promises."""

    def type_of(tensor):
        if "position" in tensor or (
            "ffn_down" in tensor and getattr(model.config, "intermediate_size", 0) % 32
        ):
            return Type.F32
        return Type[flag.upper()] if tensor.startswith("blk.") else Type.Q8_0

    return type_of


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return tmp_path_factory.mktemp("gguf")


@pytest.fixture(scope="module")
def references(files):
    """By name, the model that each file holds."""
    models = {}
    for name in FLOATS + QUANTISED:
        models[name] = random_model("llama", 256 if "K" in name else 64)
        convert(models[name], types(name)).write(files / f"{name}.gguf")
    for name, (model_type, options) in FAMILIES.items():
        models[name] = random_model(model_type, **options)
        pattern = {"gemma3.attention.sliding_window_pattern": PATTERNS.get(name)}
        convert(models[name], types("F16")).changed(pattern).write(files / f"{name}.gguf")
    return models


@pytest.fixture(scope="module", params=["tuned", "portable"])
def backend(request):
    return request.param


def arguments(backend):
    return ["--device", "cpu", "--backend", backend, "--step-tokens", 24, "--kv-tokens", 1024, "--threads", 1]


@pytest.fixture(scope="module")
def server(files, references, folder, backend):
    with Server(files, folder / "gate", args=arguments(backend)) as server:
        assert {record["backend"] for record in server.log if "weights" in record} == {backend}
        assert "unknown settings" not in server.log_text
        yield server


def assert_matches(answers, reference, tolerance):
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        logits = reference(torch.tensor([prompt + answer.tokens])).logits[0, len(prompt) - 1 : -1]
        for step, expected in zip(answer["logprobs"], logits.log_softmax(-1), strict=True):
            got = torch.tensor([entry["logprob"] for entry in step.values()])
            assert len(got) == SAMPLING["logprobs"]
            torch.testing.assert_close(got, expected[list(map(int, step))], atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", [*FLOATS, *QUANTISED, *FAMILIES])
def test_log_probabilities_match_transformers(references, backend, client, name):
    tolerance = (COARSE_TOLERANCE if name in (*QUANTISED, "gemma2-27b") else TOLERANCE)[backend]
    assert_matches(complete_all(client, name, PROMPTS, SAMPLING), references[name], tolerance)


def test_the_context_ends_where_longrope_would_change_its_factors(server):
    assert (
        server.wait_for_log("loaded", lambda record: record["model"] == "phi3-long")["context_tokens"] == 64
    )


@pytest.mark.parametrize("backend", ["tuned"], indirect=True)
@pytest.mark.parametrize("name", QUANTISED)
def test_log_probabilities_are_the_same_alone_and_under_load(server, gate, client, name):
    # Shorter than a page, so that no answer comes from another's cache.
    prompt = some_ids(13, "copied")
    alone = complete(client, name, prompt, SAMPLING)
    prompts = [prompt if index % 2 else some_ids(1 + 2 * index, index) for index in range(10)]
    with counting(server, name) as risen:
        answers = together(server, gate, name, [(prompt, SAMPLING) for prompt in prompts])
        assert risen("batch_size_sum") / risen("batch_size_count") > 3
    for answer in answers[1::2]:
        assert (answer.tokens, answer["logprobs"]) == (alone.tokens, alone["logprobs"])


@pytest.mark.parametrize("flag", ["q8_0", "q4_0"])
def test_quantize_gives_the_blocks_that_gguf_does(tmp_path, backend, flag):
    """One different weight would change the answers' bits. The flag leaves the files' blocks as they are."""
    models = {
        "llama": random_model("llama", intermediate_size=80),
        "gpt2": random_model("gpt2"),
    }
    dtypes = {"llama": torch.bfloat16, "gpt2": torch.float32}
    for name, model in models.items():
        for weight in model.parameters():
            weight.copy_(weight.to(dtypes[name]))
        copy.deepcopy(model).to(dtypes[name]).save_pretrained(tmp_path / name)
        folders.write_tokenizer(tmp_path / name)
        convert(model, quantize_types(flag, model)).write(tmp_path / f"{name}-file.gguf")
    with Server(*tmp_path.iterdir(), args=[*arguments(backend), "--quantize", flag]) as server:
        assert ("only loses accuracy" in server.log_text) == (backend == "portable")
        client = server.client()
        for name, model in models.items():
            ours, theirs = (
                [complete(client, n, p, SAMPLING) for p in PROMPTS] for n in (name, f"{name}-file")
            )
            assert [answer["logprobs"] for answer in ours] == [answer["logprobs"] for answer in theirs]
            assert_matches(ours, model, COARSE_TOLERANCE[backend])
