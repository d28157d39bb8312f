"""The tokenizers in GGUF files, against the ones that they were converted from."""

import io
import itertools
import json
import random
from pathlib import Path

import huggingface_hub
import pytest
import sentencepiece
import tokenizers
from gguf import TokenType
from harness import Server
from huggingface_hub.errors import LocalEntryNotFoundError
from openai_api.calls import HELLO, Api

from text import folders
from text.gguf_files import VOCABULARY, convert, random_model

FRAGMENTS = [
    *["the", "The", "THE", "server", "request", "don't", "I'LL", "we've", "camelCase"],
    *["1", "23", "4567", "٣½", ".", "...", "!?", "//", "<|im_end|>", "<|endoftext|>"],
    *["é", "e\u0301", "東京", "Привет", "🦀", "\x00", "\u00a0", "\t", "\n", "\r\n", "\n\n", "   ", *" " * 12],
]
TEXTS = [
    "".join(random.Random(seed).choices(FRAGMENTS, k=length))
    for seed, length in enumerate([1, 2, 3, 800] * 3)
]
PRETRAINED = {"smollm": "HuggingFaceTB/SmolLM2-135M", "gpt-2": "openai-community/gpt2"}
# Whether each puts a space before the text.
SENTENCEPIECE = {"spaced": True, "unspaced": False}

SAMPLE = "I'LL getId(x's  12345;\n/é"
GPT_4 = "I|'LL| getId|(x|'s| | |123|45|;\n|/é"
# Where each cuts `SAMPLE`, and whether it adds a first token, keeps whole words and composes accents.
SCHEMES = {
    "phi-2": ("I|'|LL| getId|(|x|'s| | 12345|;|\n|/|é", False, False, False),
    "refact": ("I|'|LL| getId|(|x|'s|  |1|2|3|4|5|;|\n|/|é", False, False, False),
    "llama-bpe": (GPT_4, True, True, False),
    "smaug-bpe": (GPT_4, False, True, False),
    "dbrx": (GPT_4, False, False, False),
    "qwen2": ("I|'LL| getId|(x|'s| | |1|2|3|4|5|;\n|/é", False, False, True),
    "gpt-4o": ("I'LL| get|Id|(x's| | |123|45|;\n/|é", False, False, False),
    "tekken": ("I|'LL| get|Id|(x|'s| | |1|2|3|4|5|;\n/|é", True, True, False),
}


def write(path, names, types, **keys):
    keys = {"tokens": names, "token_type": [int(kind) for kind in types], **keys}
    vocabulary = dict.fromkeys(VOCABULARY) | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    convert(random_model("llama", width=16, vocab_size=len(names))).changed(vocabulary).write(path)


def write_pretrained(path, repository):
    try:
        file = huggingface_hub.hf_hub_download(repository, "tokenizer.json", local_files_only=True)
    except LocalEntryNotFoundError:
        file = huggingface_hub.hf_hub_download(repository, "tokenizer.json")
    original = tokenizers.Tokenizer.from_file(file)
    ids, added = range(original.get_vocab_size()), original.get_added_tokens_decoder()
    types = [TokenType.CONTROL if id in added else TokenType.NORMAL for id in ids]
    merges = [" ".join(pair) for pair in json.loads(original.to_str())["model"]["merges"]]
    write(path, [original.id_to_token(id) for id in ids], types, model="gpt2", pre=path.stem, merges=merges)
    return original


def write_sentencepiece(path, adds_space):
    """Trained with Llama 2's options."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(Path(json.decoder.__file__).read_text().splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        split_digits=True,
        allow_whitespace_only_pieces=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        add_dummy_prefix=adds_space,
        # After one of these, llama.cpp adds a space where SentencePiece would not.
        user_defined_symbols=[] if adds_space else ["\n", "\n\n", "camel"],
        num_threads=1,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = list(range(len(original)))
    names = original.id_to_piece(ids)
    special = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
    special |= dict.fromkeys(["\n", "\n\n", "camel"], TokenType.USER_DEFINED)
    types = [
        TokenType.BYTE if original.is_byte(id) else special.get(names[id], TokenType.NORMAL) for id in ids
    ]
    write(path, names, types, model="llama", scores=original.get_score(ids), add_space_prefix=adds_space)
    return original


def write_substrings(path):
    """Any part of `SAMPLE` merges into one token, so the tokens are the words. No merge leads to `zz`."""
    letters = folders.byte_names()
    sample = "".join(letters[byte] for byte in SAMPLE.encode())
    cuts = itertools.combinations(range(len(sample) + 1), 3)
    pairs = dict.fromkeys((sample[start:middle], sample[middle:end]) for start, middle, end in cuts)
    names = [*letters, *dict.fromkeys(map("".join, pairs)), "zz"]
    types = [TokenType.NORMAL] * len(names) + [TokenType.CONTROL]
    keys = {"pre": path.stem, "merges": [" ".join(pair) for pair in pairs], "bos_token_id": len(names)}
    write(path, [*names, "<begin>"], types, model="gpt2", **keys)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("vocabularies")


@pytest.fixture(scope="module")
def originals(root):
    pretrained = {
        name: write_pretrained(root / f"{name}.gguf", source) for name, source in PRETRAINED.items()
    }
    trained = {name: write_sentencepiece(root / f"{name}.gguf", adds) for name, adds in SENTENCEPIECE.items()}
    return pretrained | trained


@pytest.fixture(scope="module")
def server(root, originals):
    for name in SCHEMES:
        write_substrings(root / f"{name}.gguf")
    chat = {"tokenizer.chat_template.tool_use": "{{ tools[0].function.name }}", "general.sampling.top_k": 1}
    convert(random_model("llama", width=16)).changed(chat).write(root / "chat.gguf")
    with Server(root, args=["--device", "cpu", "--threads", 1, "--kv-tokens", 1024]) as server:
        yield server


@pytest.fixture(scope="module")
def api(server):
    return Api(server)


@pytest.mark.parametrize("name", PRETRAINED)
def test_byte_level_tokens_are_those_of_the_original(api, originals, name):
    for text in TEXTS:
        ids = originals[name].encode(text).ids
        assert api.post("/tokenize", model=name, prompt=text)["tokens"] == ids, text
        assert api.post("/detokenize", model=name, tokens=ids)["prompt"] == originals[name].decode(ids, False)


@pytest.mark.parametrize("name", SENTENCEPIECE)
def test_sentencepiece_tokens_are_those_of_the_original(api, originals, name):
    for text in [*TEXTS, Path(json.encoder.__file__).read_text()]:
        ids = originals[name].encode(text, add_bos=True)
        assert api.post("/tokenize", model=name, prompt=text)["tokens"] == ids, text
        assert api.post("/detokenize", model=name, tokens=ids[1:])["prompt"] == text


@pytest.mark.parametrize("name", SCHEMES)
def test_pre_tokenizer_is_chosen_by_its_name(api, name):
    def words(text, **keys):
        ids = api.post("/tokenize", model=name, prompt=text, **keys)["tokens"]
        return "|".join(api.post("/detokenize", model=name, tokens=[id])["prompt"] for id in ids)

    cuts, adds_first, keeps_whole, composes = SCHEMES[name]
    assert words(SAMPLE, add_special_tokens=False) == cuts
    assert words("zz") == "<begin>|" * adds_first + ("zz" if keeps_whole else "z|z")
    assert words("e\u0301").endswith("é") == composes


def test_chat_has_the_files_templates_and_sampling(api):
    def rendered(**keys):
        ids = api.post("/tokenize", model="chat", messages=HELLO, **keys)["tokens"]
        return api.post("/detokenize", model="chat", tokens=ids)["prompt"]

    assert rendered() == "<begin>[system] Be brief.<end>\n[user] Hello<end>\n[assistant] "
    assert rendered(chat_template_kwargs={"tools": [{"function": {"name": "saw"}}]}) == "<begin>saw"
    assert api.says("chat", max_tokens=12, seed=1) == api.says("chat", max_tokens=12, temperature=0)


@pytest.mark.parametrize("name", ["smollm", "spaced"])
def test_constrained_answer_streams_its_text_and_stops(api, name):
    chunks = api.complete(name, stream=True, max_tokens=50, seed=0, structured_outputs={"regex": "a b 🦀é"})
    assert "".join(chunk.choices[0].text for chunk in chunks) == "a b 🦀é"
    assert chunks[-1].choices[0].finish_reason == "stop"
