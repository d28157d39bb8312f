"""Writes Hugging Face folders of tiny models with transformers itself."""

import copy
import itertools

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers, processors

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# A byte's id is its value.
AB, DE, BEGIN, END, POISON = range(256, 261)
VOCAB_SIZE = 261
CONTEXT = 1024
LONG_CONTEXT = 65536

# What the scripted model says after `#`, over and over. No byte occurs twice.
RARE = "龘🦀é䶵"

CHAT_TEMPLATE = """\
{{ bos_token }}{% if messages[0].role != 'system' %}[system] Be brief.{{ eos_token }}
{% endif %}
{% for message in messages %}
    {% if message.role not in ('system', 'user', 'assistant') %}
        {{ raise_exception('no such role: ' ~ message.role) }}
    {% endif %}
[{{ message['role'] }}] {{ message.content.strip() }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant] {% endif %}"""

SIZES = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 3, "num_attention_heads": 4}


def byte_names():
    """Byte-level BPE shows a printable byte as itself, and the others as characters from U+0100 on."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    spare = itertools.count(0x100)
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


def write_tokenizer(folder):
    names = [*byte_names(), "ab", "de"]
    tokenizer = tokenizers.Tokenizer(models.BPE({name: id for id, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<begin>", "<end>", "<poison>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<begin> $A", special_tokens=[("<begin>", BEGIN)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<begin>", eos_token="<end>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)


def tiny_config(model_type, **options):
    sizes = (
        {"n_embd": 48, "n_layer": 2, "n_head": 4}
        if model_type == "gpt2"
        else {**SIZES, "num_key_value_heads": 2}
    )
    usual = {
        "vocab_size": VOCAB_SIZE,
        "max_position_embeddings": CONTEXT,
        "bos_token_id": BEGIN,
        "eos_token_id": END,
        "pad_token_id": None,
    }
    return {"model_type": model_type, **sizes, **usual, **copy.deepcopy(options)}


def random_model(model_type, **options):
    """Every weight matters: biases aren't zero, and norms aren't one."""
    config = transformers.AutoConfig.for_model(**tiny_config(model_type, **options))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    # Gemma adds the one itself.
    norm_mean = 0.0 if model_type.startswith("gemma") else 1.0
    for name, weight in model.named_parameters():
        weight.normal_(norm_mean if weight.ndim == 1 and name.endswith("weight") else 0.0, 0.15)
    return model


def write_random(folder, poisoned=False):
    """If `poisoned`, the keys and values of `POISON` are NaN. Greedy decoding never chooses that token."""
    model = random_model("llama")
    if poisoned:
        model.model.embed_tokens.weight[POISON] = torch.nan
    model.lm_head.weight[POISON] = 0
    model.save_pretrained(folder)
    write_tokenizer(folder)


def write_scripted(folder):
    """Each token is followed by the next in its script, whatever came before. After `>` it says `xabcde`."""
    width = 272
    sizes = {"hidden_size": width, "num_hidden_layers": 1, "num_key_value_heads": 1}
    model = random_model("llama", max_position_embeddings=LONG_CONTEXT, **sizes)
    for weight in model.parameters():
        weight.fill_(float(weight.ndim == 1))
    model.model.embed_tokens.weight.copy_(torch.eye(VOCAB_SIZE, width))
    rare = list(RARE.encode())
    for script in (
        [ord(">"), ord("x"), AB, ord("c"), DE, END, ord("z"), ord("z")],
        [ord("#"), *rare, rare[0]],
    ):
        for token, following in itertools.pairwise(script):
            model.lm_head.weight[following, token] = 2
    model.save_pretrained(folder)
    write_tokenizer(folder)
