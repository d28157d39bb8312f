"""Decoding on the stand-in for a GPU that computes, against the portable back end on the CPU."""

import pytest
from cuda.standins import Fake
from harness import Server, run
from server.compilable import Gru
from server.folders import write_model

from text import folders
from text.calls import GREEDY, Typed, refused, some_ids

SLIDING = {"head_dim": 16, "sliding_window": 9, "num_hidden_layers": 2}
FAMILIES = {
    "gpt2": {},
    "gemma2": {**SLIDING, "attn_logit_softcapping": 2.0},
    "gemma3_text": {**SLIDING, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {**SLIDING, "partial_rotary_factor": 0.5, "pad_token_id": 0},
    "smollm3": {"num_hidden_layers": 2, "no_rope_layer_interval": 2, "pad_token_id": 0},
    "granite": {"num_hidden_layers": 1, "residual_multiplier": 0.5, "attention_multiplier": 0.2},
}


def request(length, count, constraint=None, **sampling):
    sampling = {"max_tokens": count, "seed": length, "ignore_eos": True, **sampling}
    return {"token_ids": {"ids": some_ids(length, length)}, "sampling": sampling, "constraint": constraint}


# They end at different times, so the batch changes size.
EVERY_SAMPLER = [
    request(1, 20, temperature=0),
    request(2, 6, temperature=0.7),
    request(3, 17, logprobs=2),
    request(5, 14, top_k=5),
    request(8, 9, repetition_penalty=1.5, presence_penalty=1),
    request(13, 11, top_p=0.8, n=2),
    request(17, 12, logit_bias={7: 5}),
    request(21, 8, temperature=1.5, min_p=0.2),
    request(34, 10, constraint={"regex": "[a-f]{40}"}),
    request(40, 9, min_tokens=5, stop_token_ids=range(200)),
    request(55, 4, prompt_logprobs=1),
]
SHORT = [request(3, 6, **GREEDY)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("decoded")
    folders.write_random(root / "llama")
    folders.write_random(root / "poisoned", poisoned=True)
    for name, options in FAMILIES.items():
        folders.random_model(name, **options).save_pretrained(root / name)
        folders.write_tokenizer(root / name)
    return root


@pytest.fixture(scope="module")
def cpu(models):
    with Server(models, args=["--device", "cpu", "--backend", "portable", "--threads", 1]) as server:
        yield server


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    return Fake(tmp_path_factory.mktemp("fake"))


@pytest.fixture(scope="module")
def server(gpu, models):
    with gpu.serve(models, args=["--admin", "--threads", 1, "--kv-tokens", 4096]) as server:
        yield server
        server.assert_sound()
    assert not gpu.calls().of("illegal")


def read(calls):
    """The tokens of each choice of each call, and their log-probabilities if it asked."""
    pieces = [piece for call in calls for piece in sorted(call, key=lambda piece: piece.index)]
    return [piece.token_id for piece in pieces], [each.logprob for piece in pieces for each in piece.logprobs]


def answers(server, model, requests, gpu=None):
    """Given the server's `gpu`, the requests begin together."""
    with Typed(server) as typed:
        if gpu:
            return read(gpu.together(server, typed, model, requests))
        return read([typed.begin(model=model, **fields) for fields in requests])


def assert_same(server, cpu, model, requests, gpu=None):
    (tokens, logprobs), expected = answers(server, model, requests, gpu), answers(cpu, model, requests)
    assert tokens == expected[0]
    assert logprobs == pytest.approx(expected[1], abs=1e-4)


def logged(server, message, key, model="llama"):
    return [record[key] for record in server.log if record["message"] == message and record["model"] == model]


def graph_bytes(server):
    purposes = ("graphs", "graph_scratch")
    return [server.metric("stepserve_model_memory_bytes", model="llama", purpose=each) for each in purposes]


def test_requests_of_every_kind_share_graphs_as_the_batch_changes(server, cpu, gpu):
    with gpu.watch() as calls:
        assert_same(server, cpu, "llama", EVERY_SAMPLER, gpu)
    assert calls.count("replay") >= 8
    assert len(set(logged(server, "captured", "rows"))) >= 3


@pytest.mark.parametrize("model", FAMILIES)
def test_each_family_decodes_past_its_window_and_into_a_longer_bucket(server, cpu, model):
    assert_same(server, cpu, model, [request(251, 12, logprobs=1, n=3)])
    assert logged(server, "captured", "tokens", model) == [4 * 256, 4 * 384]


@pytest.mark.parametrize("model", ["llama", "gemma2"])
def test_a_long_sequence_among_short_ones_is_not_padded_to(server, cpu, gpu, model):
    assert_same(server, cpu, model, [request(2, 8, n=12), request(600, 8, logprobs=1)], gpu)
    assert (16, 32 * 64) in zip(
        *(logged(server, "captured", key, model) for key in ("rows", "tokens")), strict=True
    )


def test_logits_of_nan_fail_only_their_own_request(server, cpu, gpu):
    # With one token each, all share a bucket.
    sound = [{**SHORT[0], "token_ids": {"ids": [token]}} for token in range(3)]
    poisoned = [
        {"token_ids": {"ids": [folders.POISON]}, "sampling": {"temperature": each}} for each in (0, 1)
    ]
    with Typed(server) as typed:
        calls = gpu.together(server, typed, "poisoned", sound + poisoned)
        for call in calls[3:]:
            with refused("INTERNAL", "no token can be chosen"):
                list(call)
        assert read(calls[:3]) == answers(cpu, "poisoned", sound)


def test_graphs_are_in_the_ledger_until_a_trim_frees_them(server, cpu, gpu):
    answers(server, "llama", SHORT)
    assert all(graph_bytes(server))
    assert run("trim", "--target", server.target).returncode == 0
    assert graph_bytes(server) == [0, 0]
    with gpu.watch() as calls:
        assert_same(server, cpu, "llama", SHORT)
    assert not calls.of("capture", "replay")


@pytest.mark.parametrize(
    ("fault", "words"), [("losing_replays", "differs"), ("refusing_captures", "cannot capture")]
)
def test_a_step_runs_uncaptured_if_its_graph_is_no_good_and_the_log_says_why(server, cpu, gpu, fault, words):
    server.client().load_model("llama")
    with getattr(gpu, fault)():
        assert_same(server, cpu, "llama", SHORT)
    assert words in logged(server, "running uncaptured", "cause")[-1]
    assert graph_bytes(server) == [0, 0]


def test_graphs_give_way_to_a_step_that_needs_their_memory(server, cpu, gpu):
    server.client().load_model("llama")
    answers(server, "llama", SHORT)
    misses = server.metric("stepserve_out_of_memory_total", model="llama")
    with gpu.crowded():
        # One token, which can't be halved, in a bucket that has no graph.
        assert_same(server, cpu, "llama", [request(1, 3)])
    assert server.metric("stepserve_out_of_memory_total", model="llama") == misses + 1
    assert graph_bytes(server) == [0, 0]


def test_graphs_give_way_to_another_models_step(server, cpu, gpu):
    server.client().load_model("llama")
    answers(server, "llama", SHORT)
    assert all(graph_bytes(server))
    with gpu.crowded():
        assert_same(server, cpu, "granite", [request(1, 3)])
    assert graph_bytes(server) == [0, 0]


def test_graphs_give_way_to_a_step_programs_load(server, gpu, models):
    server.client().load_model("llama")
    answers(server, "llama", SHORT)
    assert all(graph_bytes(server))
    write_model(models / "program", Gru())
    with gpu.crowded():
        server.client().load_model("program")
    assert graph_bytes(server) == [0, 0]


@pytest.fixture(scope="module")
def cramped(models, tmp_path_factory):
    args = ["--admin", "--threads", 1, "--memory", "40MiB", "--step-tokens", 128]
    with Fake(tmp_path_factory.mktemp("cramped")).serve(models / "llama", args=args) as server:
        yield server
        server.assert_sound()


def test_a_bucket_that_would_pass_the_graphs_budget_runs_uncaptured(cramped, cpu):
    assert_same(cramped, cpu, "llama", SHORT)
    assert_same(cramped, cpu, "llama", [request(400, 4, n=60)])
    assert logged(cramped, "captured", "rows") == [1]
    assert "may hold 5.0 MiB" in logged(cramped, "running uncaptured", "cause")[0]
    assert 0 < sum(graph_bytes(cramped)) <= 5 << 20


def test_graphs_make_room_for_a_reload_and_are_captured_again_once_the_new_cache_has_grown(cramped, cpu):
    capacity, before = (
        cramped.metric("stepserve_kv_capacity_tokens"),
        len(logged(cramped, "captured", "rows")),
    )
    with Typed(cramped) as typed:
        # Nobody reads it, so it keeps the old version loaded, and the new one's cache small.
        unread = typed.begin(model="llama", **request(1, 1000, n=60, logprobs=100))
        cramped.wait_for_log("captured", lambda record: record["rows"] == 64)
        cramped.client().load_model("llama")
        assert graph_bytes(cramped) == [0, 0]
        assert_same(cramped, cpu, "llama", SHORT)
        assert not logged(cramped, "resized the KV cache", "kv_tokens")
        unread.cancel()
    cramped.wait_for_log("resized the KV cache", lambda record: record["kv_tokens"] == capacity)
    assert_same(cramped, cpu, "llama", SHORT)
    assert logged(cramped, "captured", "rows")[before:].count(1) == 2
