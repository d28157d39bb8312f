"""A server of tiny models, and one with a token, a small `--max-message` and a slash in its model's name."""

import json
import shutil

import pytest
import tokenizers
import transformers
from harness import Server
from server.folders import write_model
from server.programs import Counter
from text import folders, tool_models
from text.calls import Typed

from openai_api.calls import TOKEN, Api

GENERATION_CONFIGS = {
    "advised": {"do_sample": True, "temperature": 0.6, "top_k": 7, "repetition_penalty": 1.4, "top_p": 9},
    "greedy": {"do_sample": False, "temperature": 0.6},
}
# It shows what a template is given.
MIRROR = """{{ {
    'messages': messages, 'think': enable_thinking | default(none), 'mood': mood | default(none)
} | tojson }}"""


def write_sentencepiece(folder):
    """It puts a token and a space in front of a text."""
    names = ["<s>", "▁", "a", "é", "▁a"]
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE({name: id for id, name in enumerate(names)}, [("▁", "a")])
    )
    inner.pre_tokenizer, inner.decoder = (
        tokenizers.pre_tokenizers.Metaspace(),
        tokenizers.decoders.Metaspace(),
    )
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>").save_pretrained(folder)


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    folder, families = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("families")
    folders.write_random(folder / "random")
    folders.write_random(folder / "poisoned", poisoned=True)
    folders.write_scripted(folder / "scripted")
    tool_models.write_all(families)
    shutil.move(families / "hermes", folder)
    for name, config in GENERATION_CONFIGS.items():
        shutil.copytree(folder / "random", folder / name)
        (folder / name / "generation_config.json").write_text(json.dumps(config))
    (folder / "greedy/chat_template.jinja").write_text(MIRROR)
    write_sentencepiece(shutil.copytree(folder / "random", folder / "spaced"))
    write_model(folder / "counter", Counter())
    return folder


@pytest.fixture(scope="package")
def server(folder):
    with Server(folder, args=["--device", "cpu", "--memory", "2GiB", "--max-queue", "128MiB"]) as server:
        yield server
        server.assert_sound()


@pytest.fixture(scope="package")
def guarded(folder, tmp_path_factory):
    tokens = tmp_path_factory.mktemp("secret") / "tokens"
    tokens.write_text(TOKEN)
    args = ["--device", "cpu", "--name", "org/tiny", "--token-file", tokens, "--max-message", "64KiB"]
    with Server(folder / "scripted", args=[*args, "--kv-tokens", 8192]) as server:
        yield Api(server)
        server.assert_sound()


@pytest.fixture(scope="package")
def api(server):
    return Api(server)


@pytest.fixture(scope="package")
def typed(server):
    with Typed(server) as typed:
        yield typed


@pytest.fixture(scope="package")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder / "random")
