"""Exports a sentence embedding model. Nothing is fed back, so a request is one step."""

import argparse
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn

import stepserve

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SIZES = [16, 32, 64, 128, 256]


class Embed(nn.Module):
    def __init__(self, model: SentenceTransformer) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor) -> dict[str, Tensor]:
        # Padding is masked out here, which is what makes `pad` safe.
        features = self.model({"input_ids": input_ids, "attention_mask": (input_ids != 0).long()})
        return {"embedding": features["sentence_embedding"]}


def export(folder: Path) -> None:
    model = SentenceTransformer(MODEL, device="cpu")
    vocabulary = (0, len(model.tokenizer) - 1)
    stepserve.export(
        Embed(model),
        torch.tensor([model.tokenizer.encode("An example sentence.")]),
        folder,
        inputs={"input_ids": stepserve.Input(shape=[-1], pad=0, pad_to=SIZES, range=vocabulary)},
        format="torchscript",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the model, such as models/embeddings")
    export(parser.parse_args().folder)
