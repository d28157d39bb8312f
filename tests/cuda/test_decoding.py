"""What a language model's steps ask of a GPU, seen on the mock."""

import pytest
import torch
from cuda.standins import Mock
from text import folders
from text.calls import Typed, some_ids

# libtorch sorts and sums rows this long with the kernels that a real vocabulary gets.
VOCAB_SIZE = 5000
LOGITS = f"device>pinned {4 * VOCAB_SIZE}"
MODELS = {
    "llama": (torch.bfloat16, {"head_dim": 64}),
    "gpt2": (torch.float32, {}),
    "gemma2": (torch.float16, {"head_dim": 16, "sliding_window": 9}),
}


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    return Mock(tmp_path_factory.mktemp("mock"))


@pytest.fixture(scope="module")
def server(gpu, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, (dtype, options) in MODELS.items():
        folders.random_model(name, vocab_size=VOCAB_SIZE, **options).to(dtype).save_pretrained(folder / name)
        folders.write_tokenizer(folder / name)
    with gpu.serve(folder, args=["--step-tokens", 256]) as server:
        yield server
        server.assert_sound()
        assert "running uncaptured" not in server.log_text
    assert not gpu.calls().of("illegal")


@pytest.fixture
def typed(server):
    with Typed(server) as typed:
        yield typed


def request(length, count, **sampling):
    return {"token_ids": {"ids": some_ids(length, length)}, "sampling": {"max_tokens": count, **sampling}}


def steps(calls):
    """The device calls before each synchronisation. Copies to the host keep their sizes."""
    found = [[]]
    for call in calls.of("launch", "copy", "replay", "event", "synchronize"):
        if call.kind == "synchronize":
            found.append([])
        elif call.kind == "copy":
            found[-1].append(call.detail if "device>pinned" in call.detail else call.detail.split()[0])
        else:
            found[-1].append(call.kind)
    return [tuple(step) for step in found[:-1]]


def tokens(count):
    return f"device>pinned {8 * count}"


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "sampling", [{"temperature": 0}, {"min_p": 0.1, "n": 3}, {"top_k": 9, "top_p": 0.5, "n": 40}]
)
def test_a_decoding_step_is_three_calls_and_one_wait(gpu, typed, model, sampling):
    typed.generate(model=model, **request(3, 12, **sampling))
    with gpu.watch() as calls:
        typed.generate(model=model, **request(3, 12, **sampling))
    # The first two may compute the prompt, for the first choice and then for the others.
    assert steps(calls)[2:] == [("pinned>device", "replay", tokens(sampling.get("n", 1)))] * 10
    assert not calls.of("pin") and not calls.pageable_copies


@pytest.mark.parametrize("model", MODELS)
def test_only_the_row_that_needs_the_hosts_sampler_has_its_logits_copied(gpu, server, typed, model):
    # Beside the short ones, the long one attends in blocks.
    with gpu.watch() as calls:
        for call in gpu.together(server, typed, model, [request(3, 16, n=15), request(900, 12, logprobs=1)]):
            list(call)
    assert steps(calls).count(("pinned>device", "replay", LOGITS, tokens(15))) >= 6
    assert not calls.pageable_copies


def test_a_step_that_reads_a_prompt_beside_decoding_rows_copies_only_tokens_back(gpu, server, typed):
    with gpu.watch() as calls:
        for call in gpu.together(server, typed, "llama", [request(5, 3, top_p=0.5), request(700, 1)]):
            list(call)
    # The prompt takes three steps, and the step that was held comes before them.
    copies = [[call for call in step if "pinned" in call] for step in steps(calls)]
    assert copies == [["pinned>device", tokens(rows)] for rows in (1, 1, 1, 2)]
    assert not calls.of("replay") and not calls.pageable_copies
