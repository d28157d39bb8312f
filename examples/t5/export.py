"""Exports T5: the encoder runs once as the start program, and each step decodes one token greedily."""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import T5ForConditionalGeneration

import stepserve

MODEL = "google-t5/t5-small"
MAX_TOKENS = 128
PROMPT_SIZES = [32, 128, 512]
PAD, END = 0, 1


class Encode(nn.Module):
    """Reads the prompt, and gives the keys and values by which each decoder layer attends to it."""

    def __init__(self, t5: Any) -> None:
        super().__init__()
        self.encoder = t5.encoder
        self.keys = nn.ModuleList(block.layer[1].EncDecAttention.k for block in t5.decoder.block)
        self.values = nn.ModuleList(block.layer[1].EncDecAttention.v for block in t5.decoder.block)

    def forward(self, input_ids: Tensor) -> dict[str, Tensor]:
        mask = input_ids != PAD
        encoded = self.encoder(input_ids=input_ids, attention_mask=mask).last_hidden_state
        heads = self.encoder.config.num_heads
        projected = torch.stack(
            [torch.stack([layer(encoded) for layer in x]) for x in (self.keys, self.values)]
        )
        # [rows, layer, key or value, head, token, width]
        return {"prompt": projected.unflatten(-1, (heads, -1)).permute(2, 1, 0, 4, 3, 5), "mask": mask}


class Decode(nn.Module):
    """One token. The cache is a window of fixed size, so that sequences of any age share a batch."""

    def __init__(self, t5: Any) -> None:
        super().__init__()
        self.decoder = t5.decoder
        self.head = t5.lm_head
        # The newest token is always last in the window, so every step has the same position bias.
        bias = t5.decoder.block[0].layer[0].SelfAttention.compute_bias(MAX_TOKENS, MAX_TOKENS)
        self.bias = nn.Buffer(bias[:, :, -1:].detach().clone())
        self.age = nn.Buffer(torch.arange(MAX_TOKENS).flip(0))

    def forward(
        self, token: Tensor, step: Tensor, cache: Tensor, prompt: Tensor, mask: Tensor
    ) -> dict[str, Tensor]:
        own_bias = torch.where(self.age <= step[:, None, None, None], self.bias, -1e9)
        prompt_bias = torch.where(mask[:, None, None], 0.0, -1e9)
        hidden = self.decoder.embed_tokens(token)
        entries = []
        for index, block in enumerate(self.decoder.block):
            own, cross, feed_forward = block.layer
            attention, normed = own.SelfAttention, own.layer_norm(hidden)
            entry = torch.stack([attention.k(normed), attention.v(normed)], dim=1)
            entries.append(entry.unflatten(-1, (attention.n_heads, 1, -1)))
            hidden = hidden + attend(
                attention, normed, torch.cat([cache[:, index], entries[-1]], 3), own_bias
            )
            hidden = hidden + attend(
                cross.EncDecAttention, cross.layer_norm(hidden), prompt[:, index], prompt_bias
            )
            hidden = feed_forward(hidden)
        # T5 scales the logits here, which cannot change the largest.
        chosen = self.head(self.decoder.final_layer_norm(hidden)).argmax(-1)
        return {"next_token": chosen, "done": chosen == END, "entry": torch.stack(entries, dim=1)}


def attend(attention: Any, hidden: Tensor, memory: Tensor, bias: Tensor) -> Tensor:
    query = attention.q(hidden).unflatten(-1, (attention.n_heads, 1, -1))
    weights = torch.softmax(query @ memory[:, 0].mT + bias, dim=-1)
    output: Tensor = attention.o((weights @ memory[:, 1]).flatten(1))
    return output


def export(folder: Path) -> None:
    t5: Any = T5ForConditionalGeneration.from_pretrained(MODEL)
    layers, heads, width = t5.config.num_decoder_layers, t5.config.num_heads, t5.config.d_kv
    vocabulary = (0, t5.config.vocab_size - 1)
    input_ids = torch.tensor([[13959, 1566, 12, 2968, 10, 8774, END]])
    encode = Encode(t5)
    stepserve.export(
        Decode(t5),
        {
            "token": torch.tensor([PAD]),
            "step": torch.tensor([0]),
            "cache": torch.zeros(1, layers, 2, heads, MAX_TOKENS - 1, width),
            **encode(input_ids),
        },
        folder,
        feed={"token": "next_token", "cache": "entry"},
        inputs={
            "token": stepserve.Input(init="zeros", range=vocabulary),
            "step": stepserve.Input(fill="step"),
            "cache": stepserve.Input(init="zeros", window=3),
            "prompt": stepserve.Input(
                init="start.prompt",
                shape=[layers, 2, heads, "tokens", width],
                max_shape=[layers, 2, heads, PROMPT_SIZES[-1], width],
            ),
            "mask": stepserve.Input(init="start.mask", shape=["tokens"], max_shape=PROMPT_SIZES[-1:]),
        },
        outputs={"done": stepserve.Output(done=True, send=False), "entry": stepserve.Output(send=False)},
        start=stepserve.Start(
            encode,
            input_ids,
            inputs={
                "input_ids": stepserve.Input(shape=["tokens"], pad=PAD, pad_to=PROMPT_SIZES, range=vocabulary)
            },
        ),
        format="torchscript",
        max_batch=8,
        max_steps=MAX_TOKENS,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the model, such as models/t5")
    export(parser.parse_args().folder)
