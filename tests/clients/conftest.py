"""One server for all clients, with the examples' model, a tiny language model and a few small programs."""

import runpy

import pytest
import torch
import transformers
from harness import Server
from server.folders import write_model
from server.programs import DTYPES, Clock, Countdown, Counter, Decay, Fragile, Reverse, Walk
from text.folders import write_random

import stepserve
from clients.awaited import Awaited, LoopThread
from clients.programs import EXAMPLES


class Trend(torch.nn.Module):
    """Forecasts three values a step, each as a low and a high one, from a series of any length up to 8."""

    tensors = """
        [[input]]
        name = "history"
        dtype = "float32"
        shape = [8]
        feed = "line"
        window = 0
        pad = 0
        pad_side = "start"

        [[output]]
        name = "line"
        dtype = "float32"
        shape = [3]
        send = false

        [[output]]
        name = "band"
        dtype = "float32"
        shape = [2, 3]
    """

    def forward(self, history):
        line = history[:, -1:] + (history[:, -1:] - history[:, -2:-1]) * torch.arange(1, 4)
        return line, torch.stack([line, line + 1], 1)


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    runpy.run_path(str(EXAMPLES / "export.py"), run_name="example")["export"](folder / "smooth")
    write_random(folder / "random")
    for program in (Clock, Countdown, Counter, Decay, Fragile, Trend, Walk):
        write_model(folder / program.__name__.lower(), program(), max_batch=2)
    for dtype in DTYPES:
        write_model(folder / dtype, Reverse(dtype))
    return folder


@pytest.fixture(scope="package")
def server(folder):
    # The portable back end computes in float32, as transformers does.
    with Server(folder, args=["--device", "cpu", "--backend", "portable", "--memory", "1GiB"]) as server:
        yield server
        server.assert_sound()


@pytest.fixture(scope="package")
def loop():
    with LoopThread() as loop:
        yield loop


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request, loop):
    """Makes each kind of client in turn."""
    if request.param == "blocking":
        return stepserve.Client
    return lambda *args, **options: Awaited(loop, stepserve.AsyncClient(*args, **options))


@pytest.fixture
def client(server, connect):
    with connect(server.target) as client:
        yield client


@pytest.fixture(scope="package")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder / "random")


@pytest.fixture(scope="package")
def language_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "random")


@pytest.fixture(scope="package")
def greedy(language_model):
    """The tokens with which transformers continues a list of ids."""

    def run(ids, count):
        made = language_model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)
        return made[0, len(ids) :].tolist()

    return run


@pytest.fixture(scope="package")
def story(tokenizer, greedy):
    """What the examples' prompt leads to."""
    text = tokenizer.decode(greedy(tokenizer.encode("Once upon a time"), 16), skip_special_tokens=True)
    assert len(set(text)) > 3
    return text
