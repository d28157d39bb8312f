"""One scripted model under a template of each family. The variable `cue` chooses what it says."""

import itertools

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers

from text import folders

SPECIAL = ["<end>", "<tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<hidden>"]
# Qwen's markers are added to the vocabulary without being special.
ADDED = ["</tool_call>"]

# Each piece is a token, and decides the next. So a marker that recurs is spelled out.
SCRIPTS = {
    "1": [
        *["On it.", "<hidden>", "\n<tool", '_call>\n{"name": "wea', 'ther", "arguments": {"ci'],
        *['ty": "Zoë"}}\n', "</tool_call>", "\n ", "<tool_call>", '\n{"name": "now"}\n</tool_call>'],
    ],
    "2": ["<|python_tag|>", '{"name": "weather", "para', 'meters": {"city": "Zoë"}}'],
    "3": ["[TOOL_CALLS]", "weather", "[ARGS]", '{"city": "Zoë"}', "[TOOL_CALLS]now[ARGS]{}"],
    "4": ['[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Zoë"}},', ' {"name": "now"}]'],
    "5": ["Write <tool_", 'call>{"name": "nothing"} or <tool_c'],
}

FRAME = """\
{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for message in messages %}
[{{ message.role }}]{{ message.tool_call_id }} {{ message.content + "\\n" }}
{%- for call in message.tool_calls %}CALL{% endfor %}
{% endfor %}{{ cue }}"""
CALLS = {
    "hermes": "<tool_call>{{ call.function | tojson }}</tool_call>",
    "llama": '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}',
    "mistral-list": "[TOOL_CALLS][{{ call.function | tojson }}]",
    "mistral": "[TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ call.id }}[ARGS]"
    "{{ call.function.arguments | tojson }}",
    "unknown": "<tool_call>{{ call.function.name }}({{ call.function.arguments }})</tool_call>",
}
PLAIN = """\
{% for message in messages %}
{% if message.role not in ROLES %}{{ raise_exception("no such role") }}{% endif %}
[{{ message.role }}] {{ message.content + "\\n" }}
{%- endfor %}{{ cue }}"""
TEMPLATES = {
    **{name: FRAME.replace("CALL", call) for name, call in CALLS.items()},
    "plain": PLAIN.replace("ROLES", "('system', 'user', 'assistant')"),
    "no-system": PLAIN.replace("ROLES", "('user', 'assistant')"),
}


def write_all(folder):
    """Returns the tokenizer."""
    letters = folders.byte_names()

    def name(piece):
        return piece if piece in SPECIAL + ADDED else "".join(letters[byte] for byte in piece.encode())

    pieces = [name(piece) for script in SCRIPTS.values() for piece in script if piece not in SPECIAL + ADDED]
    inner = tokenizers.Tokenizer(models.BPE({piece: id for id, piece in enumerate(letters + pieces)}, []))
    inner.pre_tokenizer, inner.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    inner.add_special_tokens(SPECIAL)
    inner.add_tokens(ADDED)

    size, width, end = inner.get_vocab_size(), 288, inner.token_to_id("<end>")
    sizes = {"hidden_size": width, "num_hidden_layers": 1, "num_key_value_heads": 1, "vocab_size": size}
    model = folders.random_model("llama", max_position_embeddings=2048, eos_token_id=end, **sizes)
    for weight in model.parameters():
        weight.fill_(float(weight.ndim == 1))
    model.model.embed_tokens.weight.copy_(torch.eye(size, width))
    for cue, script in SCRIPTS.items():
        ids = [inner.token_to_id(name(piece)) for piece in [cue, *script, "<end>"]]
        for token, following in itertools.pairwise(ids):
            model.lm_head.weight[following, token] = 2
    for family, template in TEMPLATES.items():
        model.save_pretrained(folder / family)
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=inner, eos_token="<end>", chat_template=template
        ).save_pretrained(folder / family)
    return inner
