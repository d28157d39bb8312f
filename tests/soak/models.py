"""The soak's models, and a seeded pool of requests for them."""

import random
import string
from dataclasses import dataclass

import numpy as np
import torch
from server.folders import write_model
from server.programs import Clock, Counter, Fragile
from server.wire import request
from text import calls, folders
from torch import nn

from soak.json_client import Post

WIDTH = 128
CASES_OF_EACH_KIND = 32


class Stir(nn.Module):
    """Heavy, and exact at any batch size: every value is a whole number below 2**24."""

    tensors = """
        input = [
            { name = "key", dtype = "float32", shape = [128] },
            { name = "grid", dtype = "float32", shape = [256, 128], feed = "stirred", init = "zeros" },
        ]
        output = [
            { name = "stirred", dtype = "float32", shape = [256, 128], send = false },
            { name = "digest", dtype = "float32", shape = [128] },
        ]
    """

    def __init__(self, seed):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.register_buffer("weight", torch.randint(16, (WIDTH, WIDTH), generator=generator).float())
        self.register_buffer("bias", torch.randint(251, (256, WIDTH), generator=generator).float())

    def forward(self, key, grid):
        mixed = (grid + key[:, None]) @ self.weight + self.bias
        stirred = mixed - (mixed / 251).floor() * 251
        return stirred, stirred.sum(1)


class Drift(nn.Module):
    """A MiB of state and a MiB of noise in each row. No element's arithmetic depends on the batch."""

    tensors = """
        input = [
            { name = "key", dtype = "float32", shape = [128] },
            { name = "field", dtype = "float32", shape = [2048, 128], feed = "drifted", init = "zeros" },
            { name = "kick", dtype = "float32", shape = [2048, 128], fill = "normal" },
        ]
        output = [
            { name = "drifted", dtype = "float32", shape = [2048, 128], send = false },
            { name = "digest", dtype = "float32", shape = [128] },
        ]
    """

    def forward(self, key, field, kick):
        drifted = field.roll(1, 1) + kick + key[:, None]
        # Whole numbers add up exactly in any order, and every element counts.
        return drifted, drifted.floor().sum(1)


def write_models(folder):
    write_model(folder / "rollouts", Stir(1), max_batch=32)
    write_model(folder / "sequences", Stir(2), max_batch=32)
    write_model(folder / "fields", Drift(), max_batch=4)
    write_model(folder / "clock", Clock(), stall_timeout="1s")
    write_model(folder / "counter", Counter(), max_batch=4, idle_timeout="2s")
    write_model(folder / "fragile", Fragile(), max_batch=4)
    llama = folders.random_model("llama", hidden_size=128, intermediate_size=384, num_hidden_layers=4)
    llama.save_pretrained(folder / "llama")
    folders.write_tokenizer(folder / "llama")


@dataclass
class Case:
    """What one client wants. `kind` names the method of `Client` that asks for it."""

    kind: str
    requests: list
    # Both are filled in by a run on the idle server: each request's responses, and the seconds they took.
    solo: list | None = None
    cost: float = 0


def draw_cases(seed):
    rng = random.Random(seed)

    def stir(model, rows, steps, **parameters):
        key = np.array(rng.choices(range(251), k=rows * WIDTH), np.float32).reshape(rows, WIDTH)
        return request(model, {"key": key}, steps=steps, **parameters)

    def rollout(**parameters):
        return stir("rollouts", rng.randint(1, 4), rng.randint(12, 36), **parameters)

    def text(stream):
        # A few shared beginnings, so that the prefix cache has hits.
        prompt = calls.some_ids(32, rng.randrange(4)) + calls.some_ids(rng.randint(32, 256), rng.random())
        sampling = {"max_tokens": rng.randint(16, 48), "seed": rng.randrange(2**32), "ignore_eos": True}
        message = request("llama", outputs=["token_ids"])

        for tensor in calls.inputs(prompt, sampling, stream=stream, return_cumulative_logprob=True):
            message.inputs.append(tensor._get_tensor())
            message.raw_input_contents.append(tensor._get_content())
        return message

    def sequence():
        return [
            stir(
                "sequences", 1, 8, expect_position=8 * turn, sequence_start=turn == 0, sequence_end=turn == 3
            )
            for turn in range(4)
        ]

    def rest(route):
        rows = rng.randint(1, 4)
        key = {
            "name": "key",
            "datatype": "FP32",
            "shape": [rows, WIDTH],
            "data": rng.choices(range(251), k=rows * WIDTH),
        }
        parameters = {"steps": rng.randint(12, 36), "every": 6}
        return Post("rollouts", f"/v2/models/rollouts/{route}", {"inputs": [key], "parameters": parameters})

    def openai():
        words = "".join(rng.choices(string.ascii_lowercase + " ", k=rng.randint(32, 256)))
        path, prompt = rng.choice(
            [
                ("/v1/completions", {"prompt": words}),
                ("/v1/chat/completions", {"messages": [{"role": "user", "content": words}]}),
            ]
        )
        sampling = {"max_tokens": rng.randint(16, 48), "seed": rng.randrange(2**32), "ignore_eos": True}
        return Post("llama", path, {"model": "llama", **prompt, **sampling, "stream": rng.random() < 0.5})

    kinds = [
        lambda: Case("unary", [rollout()]),
        lambda: Case("unary", [text(False)]),
        lambda: Case("stream", [rollout(chunk=6), text(True)]),
        lambda: Case("sequence", sequence()),
        lambda: Case(
            "unary", [stir("fields", rng.randint(1, 3), rng.randint(4, 12), seed=rng.randrange(2**32))]
        ),
        lambda: Case("posts", [rest(rng.choice(["infer", "infer_stream"]))]),
        lambda: Case("posts", [openai()]),
    ]
    return [make() for make in kinds for _ in range(CASES_OF_EACH_KIND)]
