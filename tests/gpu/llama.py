"""A Llama with random weights: its Hugging Face folder, and its logits from plain PyTorch."""

import ctypes
import json
import struct
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

EPSILON, THETA, CONTEXT = 1e-5, 10000.0, 2048
CPU = torch.device("cpu")


class Sizes(NamedTuple):
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int

    def shapes(self) -> dict[str, tuple[int, ...]]:
        width, kv_width = self.width, self.width // self.heads * self.kv_heads
        layer = {
            "input_layernorm": (width,),
            "self_attn.q_proj": (width, width),
            "self_attn.k_proj": (kv_width, width),
            "self_attn.v_proj": (kv_width, width),
            "self_attn.o_proj": (width, width),
            "post_attention_layernorm": (width,),
            "mlp.gate_proj": (self.mlp_width, width),
            "mlp.up_proj": (self.mlp_width, width),
            "mlp.down_proj": (width, self.mlp_width),
        }
        return {
            "model.embed_tokens": (self.vocabulary, width),
            **{
                f"model.layers.{at}.{name}": shape
                for at in range(self.layers)
                for name, shape in layer.items()
            },
            "model.norm": (width,),
            "lm_head": (self.vocabulary, width),
        }


TINY = Sizes(256, 128, 192, 2, 4, 2)
# The sizes of two SmolLM2 models.
SMOL_135M = Sizes(49152, 576, 1536, 30, 9, 3)
SMOL_1_7B = Sizes(49152, 2048, 8192, 24, 32, 32)


class Llama:
    """Its words are its token ids, written as numbers."""

    def __init__(self, dtype: torch.dtype, sizes: Sizes = TINY, drawn_on: torch.device = CPU) -> None:
        generator, spread = torch.Generator(drawn_on).manual_seed(0), 0.12 * (TINY.width / sizes.width) ** 0.5

        def draw(shape: tuple[int, ...]) -> Tensor:
            noise = torch.randn(shape, generator=generator, device=drawn_on)
            return noise.mul(spread).add(float(len(shape) == 1)).to(CPU, dtype)

        self.sizes, self.weights = sizes, {name: draw(shape) for name, shape in sizes.shapes().items()}

    def save(self, folder: Path) -> Path:
        config = {
            "model_type": "llama",
            "vocab_size": self.sizes.vocabulary,
            "hidden_size": self.sizes.width,
            "intermediate_size": self.sizes.mlp_width,
            "num_hidden_layers": self.sizes.layers,
            "num_attention_heads": self.sizes.heads,
            "num_key_value_heads": self.sizes.kv_heads,
            "max_position_embeddings": CONTEXT,
            "rms_norm_eps": EPSILON,
            "rope_theta": THETA,
        }
        ids = {str(id): id for id in range(self.sizes.vocabulary)}
        words = {"type": "WordLevel", "vocab": ids, "unk_token": "0"}
        tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": words}
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        self._write_safetensors(folder / "model.safetensors")
        return folder

    def _write_safetensors(self, path: Path) -> None:
        index: dict[str, object] = {"__metadata__": {"format": "pt"}}
        end = 0
        for name, weight in self.weights.items():
            index[f"{name}.weight"] = {
                "dtype": {torch.float32: "F32", torch.bfloat16: "BF16"}[weight.dtype],
                "shape": list(weight.shape),
                "data_offsets": [end, end := end + weight.nbytes],
            }
        header = json.dumps(index).encode()
        header += b" " * (-len(header) % 8)
        with path.open("wb") as file:
            file.write(struct.pack("<Q", len(header)) + header)
            # The host may have no NumPy.
            file.writelines(ctypes.string_at(each.data_ptr(), each.nbytes) for each in self.weights.values())

    def logits(self, tokens: list[int]) -> Tensor:
        """After each token, in float32 on the CPU, with no cache."""
        width, head_width = self.sizes.width, self.sizes.width // self.sizes.heads
        angles = torch.arange(len(tokens))[:, None] * THETA ** -(torch.arange(0, head_width, 2) / head_width)

        def linear(name: str, x: Tensor) -> Tensor:
            return x @ self.weights[name].float().T

        def norm(name: str, x: Tensor) -> Tensor:
            return functional.rms_norm(x, [width], self.weights[name].float(), EPSILON)

        def heads(name: str, x: Tensor) -> Tensor:
            return linear(name, x).reshape(len(tokens), -1, head_width).transpose(0, 1)

        def turn(x: Tensor) -> Tensor:
            turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
            return torch.cat([turned.real, turned.imag], -1)

        x = self.weights["model.embed_tokens"].float()[tokens]
        for layer in (f"model.layers.{index}" for index in range(self.sizes.layers)):
            y = norm(f"{layer}.input_layernorm", x)
            q, k, v = (heads(f"{layer}.self_attn.{part}_proj", y) for part in "qkv")
            y = functional.scaled_dot_product_attention(turn(q), turn(k), v, is_causal=True, enable_gqa=True)
            x = x + linear(f"{layer}.self_attn.o_proj", y.transpose(0, 1).flatten(1))
            y = norm(f"{layer}.post_attention_layernorm", x)
            y = functional.silu(linear(f"{layer}.mlp.gate_proj", y)) * linear(f"{layer}.mlp.up_proj", y)
            x = x + linear(f"{layer}.mlp.down_proj", y)
        return linear("lm_head", norm("model.norm", x))
