"""What a language model's steps ask of a GPU, seen on the mock."""

from collections import Counter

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
    with gpu.serve(folder) as server:
        yield server
        server.assert_sound()
        assert "running uncaptured" not in server.log_text()
    assert not gpu.calls().of("illegal")


@pytest.fixture
def typed(server):
    with Typed(server) as typed:
        yield typed


def begin(typed, model, length=3, **sampling):
    return typed.begin(model=model, token_ids={"ids": some_ids(length, length)}, sampling={"max_tokens": 24, **sampling})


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
@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"min_p": 0.1, "n": 3}, {"top_k": 9, "top_p": 0.5, "n": 40}])
def test_a_decoding_step_is_three_calls_and_one_wait(gpu, typed, model, sampling):
    list(begin(typed, model, **sampling))
    with gpu.watch() as calls:
        list(begin(typed, model, **sampling))
    assert steps(calls)[1:] == [("pinned>device", "replay", tokens(sampling.get("n", 1)))] * 23
    assert not calls.of("pin") and not calls.pageable_copies


@pytest.mark.parametrize("model", MODELS)
def test_only_the_row_that_needs_the_hosts_sampler_has_its_logits_copied(gpu, typed, model):
    # The short ones go on until they are cancelled. Beside them the long one attends in blocks.
    short = begin(typed, model, n=15, max_tokens=1000)
    next(short)
    with gpu.watch() as calls:
        list(begin(typed, model, 900, logprobs=1))
    short.cancel()
    with_logits = Counter(step for step in steps(calls) if LOGITS in step)
    assert with_logits[("pinned>device", "replay", LOGITS, tokens(15))] >= 18
    # The step that read the prompt, and those before the capture.
    for step in with_logits:
        copies = [call for call in step if ">" in call and call != "device>device"]
        assert copies[-2:] == [LOGITS, tokens(15)] and copies[:-2] in ([], ["pinned>device"])
    assert not calls.pageable_copies
