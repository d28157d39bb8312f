"""Writes tiny transformers models with the `gguf` package, laid out as llama.cpp's converter does."""

import dataclasses

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from transformers.pytorch_utils import Conv1D

from text import folders

ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}
INTERLEAVED = ("llama", "granite", "smollm3")
# `gguf` can't quantise these. Where a block keeps its f16 scales, and their sizes for weights of about 1.
K_SCALES = {
    Type.Q4_K: (slice(0, 4), [1 / 260, 7.5 / 260]),
    Type.Q5_K: (slice(0, 4), [1 / 530, 15.5 / 530]),
    Type.Q6_K: (slice(208, 210), [1 / 1370]),
}
# GGUF's keys, and the attributes of a configuration that they hold if it has them.
SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
ROPE_SETTINGS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
VOCABULARY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": [*folders.byte_names(), "ab", "de", "<begin>", "<end>", "<poison>"],
    "tokenizer.ggml.token_type": [int(gguf.TokenType.NORMAL)] * 258 + [int(gguf.TokenType.CONTROL)] * 3,
    "tokenizer.ggml.merges": ["a b", "d e"],
    "tokenizer.ggml.bos_token_id": folders.BEGIN,
    "tokenizer.ggml.eos_token_id": folders.END,
    "tokenizer.ggml.add_bos_token": True,
    "tokenizer.chat_template": folders.CHAT_TEMPLATE,
}


@dataclasses.dataclass
class Contents:
    architecture: str
    metadata: dict
    # Each is its blocks, or its floats, and its type.
    tensors: dict

    def changed(self, metadata=(), tensors=(), architecture=None):
        """A copy in which None removes an entry."""

        def merged(old, new):
            return {key: value for key, value in (old | dict(new)).items() if value is not None}

        metadata, tensors = merged(self.metadata, metadata), merged(self.tensors, tensors)
        return Contents(architecture or self.architecture, metadata, tensors)

    def write(self, path, alignment=None):
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.architecture)
        if alignment:
            writer.add_custom_alignment(alignment)
        for key, value in self.metadata.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, (data, kind) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def floats(values):
    return np.asarray(values, np.float32), Type.F32


def random_model(model_type, width=64, **options):
    """Each product keeps its input's scale, as in a trained model, so that rounding errors don't grow."""
    if model_type == "gpt2":
        sizes = {"n_embd": width}
    else:
        sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2}
    model = folders.random_model(model_type, **{**sizes, "pad_token_id": None, **options})
    for weight in model.parameters():
        if weight.ndim == 2:
            weight *= width**-0.5 / weight.std()
    return model


def convert(model, type_of=lambda name: Type.F32):
    """`type_of` gives a matrix's type from its GGUF name. The model's weights become those of the file."""
    config, random = model.config, np.random.default_rng(0)
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    settings, tensors = _settings(model)
    for name, weight in model.named_parameters():
        stored_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if weight.ndim == 1:
            kind, data = Type.F32, weight.numpy() + np.float32(architecture.startswith("gemma"))
        else:
            is_transposed = isinstance(model.get_submodule(name.removesuffix(".weight")), Conv1D)
            matrix, kind = weight.T if is_transposed else weight, type_of(stored_name)
            data = _quantize(matrix.contiguous().numpy().copy(), kind, random)
            matrix.copy_(torch.tensor(gguf.quants.dequantize(data, kind)))
        if architecture in INTERLEAVED and (".q_proj." in name or ".k_proj." in name):
            heads = config.num_attention_heads if ".q_proj." in name else config.num_key_value_heads
            data = data[np.arange(len(data)).reshape(heads, 2, -1).swapaxes(1, 2).flatten()]
        tensors[stored_name] = data, kind
    metadata = {f"{architecture}.{key}": value for key, value in settings.items() if value is not None}
    return Contents(architecture, metadata | VOCABULARY, tensors)


def _quantize(matrix, kind, random):
    if kind not in K_SCALES:
        return gguf.quants.quantize(matrix, kind)
    (place, sizes), (weights, size) = K_SCALES[kind], gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (matrix.size // weights, size), np.uint8)
    scales = random.uniform(0.5, 1.5, (len(blocks), 1)) * matrix.std() * sizes
    blocks[:, place] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(len(matrix), -1)


def _settings(model):
    """The architecture's metadata, and the tensors that are worked out from the configuration."""
    config, tensors = model.config, {}
    settings = {key: getattr(config, name, None) for key, name in SETTINGS.items()}
    if config.model_type == "gpt2":
        return settings | {"feed_forward_length": 4 * config.n_embd}, tensors
    rope = config.rope_parameters
    if "full_attention" in rope:
        settings["rope.freq_base_swa"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    settings |= {key: rope.get(name) for key, name in ROPE_SETTINGS.items()}
    if config.model_type in (*INTERLEAVED, "phi3"):
        settings["rope.dimension_count"] = 2 * len(model.model.rotary_emb.inv_freq)
    if config.model_type == "smollm3":
        settings["attention.rope_pattern"] = list(map(bool, config.no_rope_layers))
    if config.model_type == "phi3":
        settings["attention.sliding_window"] = config.sliding_window or 0
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    elif rope["rope_type"] == "llama3":
        scaled = model.model.rotary_emb.inv_freq
        plain = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        tensors["rope_freqs.weight"] = floats(plain / scaled)
    elif rope["rope_type"] == "longrope":
        settings["rope.scaling.attn_factor"] = model.model.rotary_emb.attention_scaling
        for length in ("short", "long"):
            tensors[f"rope_factors_{length}.weight"] = floats(rope[f"{length}_factor"])
    return settings, tensors
