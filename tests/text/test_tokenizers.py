"""Folders whose tokenizer files disagree with each other, read as transformers reads them."""

import json

import pytest
import tokenizers
import transformers
from harness import Server
from tokenizers import decoders, models, normalizers

from text import folders
from text.calls import GREEDY, complete

PROMPTS = ["a b", " a", "a</s>b", "<s>a <x> b</s> a"]
SPECIAL = {"special": True, "normalized": False, "single_word": False, "lstrip": False, "rstrip": False}
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
# The model's type, `tokenizer_config.json` and `special_tokens_map.json`.
CASES = {
    "llama": ("llama", LLAMA, {}),
    "llama-legacy": ("llama", {**LLAMA, "legacy": True}, {}),
    "llama-unspaced": ("llama", {**LLAMA, "add_prefix_space": False}, {}),
    "mistral": ("mistral", LLAMA, {}),
    "map-wins": ("llama", PLAIN, {"eos_token": "<x>"}),
    "config-wins": (
        "llama",
        {**PLAIN, "added_tokens_decoder": {"2": {**SPECIAL, "content": "</s>", "rstrip": True}}},
        {"eos_token": "<x>"},
    ),
}


def write_old_sentencepiece(folder):
    """As Llama 2 shipped it: a normalizer puts the space in front."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(128)), "▁", "a", "b", "▁a", "▁b"]
    vocab = {name: id for id, name in enumerate(names)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocab, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.add_special_tokens(names[:3])
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("tokenizers")
    for name, (model_type, config, special_tokens) in CASES.items():
        folders.random_model(model_type, bos_token_id=1, eos_token_id=2).save_pretrained(root / name)
        write_old_sentencepiece(root / name)
        (root / name / "tokenizer_config.json").write_text(json.dumps(config))
        (root / name / "special_tokens_map.json").write_text(json.dumps(special_tokens))
    return root


@pytest.fixture(scope="module")
def server(root):
    with Server(root, args=["--device", "cpu", "--threads", 1]) as server:
        yield server


@pytest.mark.parametrize("name", CASES)
def test_text_gives_the_logits_of_the_ids_that_transformers_makes_of_it(root, client, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / name)
    sampling = {**GREEDY, "max_tokens": 1, "logprobs": 3}
    for prompt in PROMPTS:
        ids = tokenizer(prompt).input_ids
        by_text, by_ids = (complete(client, name, given, sampling) for given in (prompt, ids))
        assert (by_text["num_input_tokens"], by_text["logprobs"]) == (len(ids), by_ids["logprobs"]), prompt
