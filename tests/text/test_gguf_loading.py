"""A GGUF file is served wherever a folder is, and what can't be served faithfully is refused by name."""

import json
import os
import shutil

import numpy as np
import openai
import pytest
from harness import Server, run, wait_until
from server.refusals import refusal

from text import folders
from text.calls import GREEDY, complete, refused
from text.gguf_files import Type, convert, floats, random_model

NAME = "Tiny-1.5B-Instruct-Q8_0"
ARGS = ["--device", "cpu", "--kv-tokens", 128, "--threads", 1]
CHAT = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def model():
    return random_model("llama")


@pytest.fixture(scope="module")
def contents(model):
    return convert(model, lambda name: Type.Q8_0)


@pytest.fixture(scope="module")
def root(tmp_path_factory, contents):
    root = tmp_path_factory.mktemp("repository")
    contents.write(root / f"{NAME}.gguf")
    return root


@pytest.fixture(scope="module")
def server(root):
    with Server(root, args=[*ARGS, "--admin"]) as server:
        yield server
        server.assert_sound()


def fingerprints(server):
    status = json.loads(run("status", "--json", "--target", server.target).stdout)
    return {model["name"]: model["fingerprints"] for model in status["models"]}


def test_a_chat_gets_one_answer_from_openais_route_generate_and_replay(server, root, tmp_path):
    with openai.OpenAI(base_url=f"http://{server.target}/v1", api_key="none") as api:
        answer = api.chat.completions.create(model=NAME, messages=CHAT, temperature=0, max_tokens=8)
    prompt = "[system] Be brief.$\n[user] hi$\n[assistant] "
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (1 + len(prompt), 8)
    text = answer.choices[0].message.content

    flags = ["--target", server.target, "--model", NAME, "--temperature", 0, "-n", 8]
    assert run("generate", "--chat", "hi", *flags).stdout.split() == text.split()

    requests, answers = tmp_path / "requests.jsonl", tmp_path / "answers.jsonl"
    requests.write_text(json.dumps({"messages": CHAT, "temperature": 0, "max_tokens": 8}))
    result = run("replay", requests, "--model", root / f"{NAME}.gguf", "--output", answers, *ARGS)
    assert result.returncode == 0, result.stderr
    assert json.loads(answers.read_text())["text"] == text


def test_a_fingerprint_follows_the_weights_and_the_header_but_not_the_name(server, root, contents, client):
    norm, _ = contents.tensors["output_norm.weight"]
    variants = {
        "copy": contents,
        "weights": contents.changed(tensors={"output_norm.weight": floats(-norm)}),
        "template": contents.changed({"tokenizer.chat_template": "{{ messages }}"}),
    }
    for name, variant in variants.items():
        variant.write(root / f"{name}.gguf")
        client.load_model(name)
    found = {name: fingerprint for name, (fingerprint,) in fingerprints(server).items()}
    assert found["copy"] == found[NAME]
    assert len({found[name] for name in variants}) == 3


def test_a_watched_folder_serves_files_by_stem_and_folders_of_one_file_by_their_own_name(
    contents, model, tmp_path
):
    root = tmp_path / "models"
    for path in ("a.b.gguf", "chat/x.gguf", "versioned/1/x.gguf", "versioned/7/y.GGUF"):
        contents.write(root / path)
    # Repositories of GGUF files often have a configuration.
    model.config.save_pretrained(root / "chat")
    with Server(root, args=[*ARGS, "--watch", "--watch-interval", "20ms"]) as server:
        client = server.client()
        index = {(each.name, each.version) for each in client.get_model_repository_index().models}
        assert index == {("a.b", "1"), ("chat", "1"), ("versioned", "1"), ("versioned", "7")}

        before = complete(client, "a.b", "a", GREEDY).tokens
        convert(random_model("qwen2")).write(tmp_path / "new.gguf").rename(root / "a.b.gguf")
        wait_until(lambda: complete(client, "a.b", "a", GREEDY).tokens != before, "the new file to be served")
        (root / "a.b.gguf").unlink()
        wait_until(lambda: not client.is_model_ready("a.b"), "the model to be unloaded")


def test_files_beside_a_model_folder_are_served_only_if_named(contents, model, tmp_path):
    model.save_pretrained(tmp_path / "source")
    folders.write_tokenizer(tmp_path / "source")
    for path in ("source/x.gguf", "source.gguf", "downloads/a.gguf", "downloads/b.gguf", "2024/x.gguf"):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).touch()
    contents.write(tmp_path / "unnamed.gguf")
    with Server(tmp_path, contents.write(tmp_path / "named.gguf"), args=ARGS) as server:
        assert {each.name for each in server.client().get_model_repository_index().models} == {
            "source",
            "named",
        }
        assert server.log_text.count("are passed over") == 1


def test_unusual_spellings_change_nothing_and_an_unknown_setting_is_named(server, root, contents, client):
    spellings = {"llama.attention.head_count_kv": [2, 2], "llama.expert_count": 0, "split.count": 0}
    contents.changed({"llama.novelty": 1, **spellings}).write(root / "novel.gguf", alignment=256)
    client.load_model("novel")
    assert "ignoring the unknown settings `llama.novelty`" in server.log_text
    assert complete(client, "novel", "a", GREEDY).tokens == complete(client, NAME, "a", GREEDY).tokens


UNSUPPORTED = {
    "`general.architecture`: `mamba` is not supported": {"architecture": "mamba"},
    "`split.count`: a model that is split into 3 files": {"metadata": {"split.count": 3}},
    "`llama.expert_count`: a mixture of experts": {"metadata": {"llama.expert_count": 8}},
    "a LoRA adapter": {"metadata": {"general.type": "adapter"}},
    "a projector": {"architecture": "clip"},
    "a Hadamard transform": {"metadata": {"prism.hadamard.version": 1}},
    "`llama.pooling_type`: a model for embeddings": {"metadata": {"llama.pooling_type": 3}},
    "`llama.attention.causal`": {"metadata": {"llama.attention.causal": False}},
    "`llama.rope.dimension_count`": {"metadata": {"llama.rope.dimension_count": 8}},
    "`llama.rope.scaling.type`: `new` is not supported": {"metadata": {"llama.rope.scaling.type": "new"}},
    "`llama.rope.freq_base`: expected a positive number": {"metadata": {"llama.rope.freq_base": -1.0}},
    "`llama.block_count` is missing": {"metadata": {"llama.block_count": None}},
    "`llama.block_count`: expected 1 to 4096": {"metadata": {"llama.block_count": 2**30}},
    "`llama.attention.key_length`: expected at most": {"metadata": {"llama.attention.key_length": 2**28}},
    "`llama.attention.head_count`: expected the same size": {
        "metadata": {"llama.attention.head_count": [4, 2]}
    },
    "`llama.attention.head_count_kv`: expected a divisor of `llama.attention.head_count`": {
        "metadata": {"llama.attention.head_count_kv": 3}
    },
    "the metadata implies the shape [1048576, 64]": {"metadata": {"llama.feed_forward_length": 2**20}},
    "tensor `blk.1.ffn_up.weight` is missing": {"tensors": {"blk.1.ffn_up.weight": None}},
    "tensor `output.bias`: not supported": {"tensors": {"output.bias": floats([0] * folders.VOCAB_SIZE)}},
    "tensor `blk.1.attn_k.weight`: not supported": {"metadata": {"llama.block_count": 1}},
    "tensor `rope_freqs.weight`: expected positive": {"tensors": {"rope_freqs.weight": floats([0] * 8)}},
    "tensor `blk.0.attn_q.weight`: IQ4_NL is not supported": {
        "tensors": {"blk.0.attn_q.weight": (np.zeros((64, 36), np.uint8), Type.IQ4_NL)}
    },
    "tensor `output_norm.weight`: expected a vector of F32": {
        "tensors": {"output_norm.weight": (np.zeros(68, np.uint8), Type.Q8_0)}
    },
}
DAMAGED = {
    "truncated": lambda data: data[:-100],
    "damaged: expected": lambda data: data[:-1000] + bytes(64) + data[-1000:],
    "not a GGUF file": lambda data: b"<!DOCTYPE html>" + data,
}


@pytest.mark.parametrize("phrase", [*UNSUPPORTED, *DAMAGED])
def test_an_unsupported_or_damaged_file_is_refused_by_name(root, contents, client, phrase):
    path = contents.changed(**UNSUPPORTED.get(phrase, {})).write(root / "bad.gguf")
    if phrase in DAMAGED:
        path.write_bytes(DAMAGED[phrase](path.read_bytes()))
    with refused("INVALID_ARGUMENT", f"{path}: ", phrase):
        client.load_model("bad")


def test_a_path_that_is_not_one_models_file_is_refused(root, tmp_path):
    assert f"{tmp_path}/absent.gguf: No such file" in refusal(tmp_path / "absent.gguf")
    os.mkfifo(tmp_path / "pipe.gguf")
    assert "expected a regular file" in refusal(tmp_path / "pipe.gguf")
    (tmp_path / "chat/1").mkdir(parents=True)
    for name in "ab":
        shutil.copy(root / f"{NAME}.gguf", tmp_path / f"chat/1/{name}.gguf")
    assert "b.gguf would both be version 1" in refusal(tmp_path / "chat")


def test_check_says_that_it_is_a_language_model(root):
    result = run("check", root / f"{NAME}.gguf")
    assert result.returncode == 2 and "language model" in result.stderr
