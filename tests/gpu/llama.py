"""A small Llama with random weights: its Hugging Face folder, and its logits from plain PyTorch."""

import json
import struct
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

VOCABULARY, WIDTH, MLP_WIDTH, LAYERS, HEADS, KV_HEADS = 256, 128, 192, 2, 4, 2
HEAD_WIDTH = WIDTH // HEADS
EPSILON, THETA = 1e-5, 10000.0

_LAYER = {
    "input_layernorm": (WIDTH,),
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (KV_HEADS * HEAD_WIDTH, WIDTH),
    "self_attn.v_proj": (KV_HEADS * HEAD_WIDTH, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "post_attention_layernorm": (WIDTH,),
    "mlp.gate_proj": (MLP_WIDTH, WIDTH),
    "mlp.up_proj": (MLP_WIDTH, WIDTH),
    "mlp.down_proj": (WIDTH, MLP_WIDTH),
}
_SHAPES = {
    "model.embed_tokens": (VOCABULARY, WIDTH),
    **{f"model.layers.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in _LAYER.items()},
    "model.norm": (WIDTH,),
    "lm_head": (VOCABULARY, WIDTH),
}


class Llama:
    """Its words are its token ids, written as numbers."""

    def __init__(self, dtype: torch.dtype) -> None:
        generator = torch.Generator().manual_seed(0)
        self.weights = {
            name: (float(len(shape) == 1) + 0.12 * torch.randn(shape, generator=generator)).to(dtype)
            for name, shape in _SHAPES.items()
        }

    def save(self, folder: Path) -> Path:
        config = {
            "model_type": "llama",
            "vocab_size": VOCABULARY,
            "hidden_size": WIDTH,
            "intermediate_size": MLP_WIDTH,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "max_position_embeddings": 512,
            "rms_norm_eps": EPSILON,
            "rope_theta": THETA,
        }
        words = {"type": "WordLevel", "vocab": {str(id): id for id in range(VOCABULARY)}, "unk_token": "0"}
        tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": words}
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        (folder / "model.safetensors").write_bytes(self._safetensors())
        return folder

    def _safetensors(self) -> bytes:
        index, data = {}, bytearray()
        for name, weight in self.weights.items():
            index[f"{name}.weight"] = {
                "dtype": {torch.float32: "F32", torch.bfloat16: "BF16"}[weight.dtype],
                "shape": list(weight.shape),
                "data_offsets": [len(data), len(data) + weight.nbytes],
            }
            data.extend(weight.view(torch.uint8).flatten().tolist())
        header = json.dumps(index).encode()
        header += b" " * (-len(header) % 8)
        return struct.pack("<Q", len(header)) + header + data

    def logits(self, tokens: list[int]) -> Tensor:
        """After each token, in float32 on the CPU, with no cache."""
        angles = torch.arange(len(tokens))[:, None] * THETA ** -(torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)

        def linear(name: str, x: Tensor) -> Tensor:
            return x @ self.weights[name].float().T

        def norm(name: str, x: Tensor) -> Tensor:
            return functional.rms_norm(x, [WIDTH], self.weights[name].float(), EPSILON)

        def heads(name: str, x: Tensor) -> Tensor:
            return linear(name, x).reshape(len(tokens), -1, HEAD_WIDTH).transpose(0, 1)

        def turn(x: Tensor) -> Tensor:
            turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
            return torch.cat([turned.real, turned.imag], -1)

        x = self.weights["model.embed_tokens"].float()[tokens]
        for layer in (f"model.layers.{index}" for index in range(LAYERS)):
            y = norm(f"{layer}.input_layernorm", x)
            q, k, v = (heads(f"{layer}.self_attn.{part}_proj", y) for part in "qkv")
            y = functional.scaled_dot_product_attention(turn(q), turn(k), v, is_causal=True, enable_gqa=True)
            x = x + linear(f"{layer}.self_attn.o_proj", y.transpose(0, 1).flatten(1))
            y = norm(f"{layer}.post_attention_layernorm", x)
            y = functional.silu(linear(f"{layer}.mlp.gate_proj", y)) * linear(f"{layer}.mlp.up_proj", y)
            x = x + linear(f"{layer}.mlp.down_proj", y)
        return linear("lm_head", norm("model.norm", x))
