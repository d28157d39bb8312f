"""Noise that a module draws for itself, and the caller's own loop as a reference."""

import re

import numpy as np
import pytest
import torch
from server.oracle import normal_noise
from torch import distributions, nn
from torch.nn import functional

from stepserve import ExportError, Input, Output

X = torch.ones(2, 4)


def refused(message):
    return pytest.raises(ExportError, match=re.escape(message))


def walk(x):
    return 0.9 * x + torch.randn_like(x)


def test_lifted_noise_follows_the_seed(export, serve):
    manifest = export(walk, X, feed={"x": "y"}, lift_noise=True)
    assert manifest["input"]["noise.0"] == {"dtype": "float32", "shape": [4], "fill": "normal"}

    actual = serve().rollout("model", {"x": X[:1].numpy()}, steps=3, seed=5)["y"][0]

    x = X[0].numpy()
    for position in range(3):
        x = 0.9 * x + normal_noise(5, position, "noise.0", 4)
        np.testing.assert_allclose(actual[position], x, atol=1e-6)


DRAWS = {
    "randn": lambda x: torch.randn(x.shape[0], 4),
    "rand": lambda x: torch.rand(size=x.shape, dtype=torch.float64),
    "merged rows": lambda x: torch.randn(x.shape[0] * 4).view(-1, 4),
    "rows second": lambda x: torch.randn(4, x.shape[0]).T,
    "one for all rows": lambda x: x * torch.rand(4),
    "normal": lambda x: torch.normal(x, 3.0),
    "in place": lambda x: torch.empty_like(x).uniform_(2, 5) + torch.empty_like(x).normal_(std=2),
    "exponential": lambda x: torch.empty_like(x).exponential_(2),
    "bernoulli": lambda x: torch.bernoulli(0.2 * x) + torch.empty_like(x).bernoulli_(0.9),
    "dropout": lambda x: functional.dropout(x, 0.3),
    "channels": lambda x: functional.dropout2d(x.view(-1, 2, 2, 1), 0.3).diff(dim=1).abs().flatten(1),
    "rsample": lambda x: distributions.Normal(x, 2.0, validate_args=False).rsample(),
    "categorical": lambda x: distributions.Categorical(x * torch.arange(4), validate_args=False).sample(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_lifted_draw_has_pytorchs_distribution(export, folder, name):
    inputs = export(DRAWS[name], X, lift_noise=True)["input"]
    rows, noise = 4000, []
    for spec in list(inputs.values())[1:]:
        draw = torch.randn if spec["fill"] == "normal" else torch.rand
        value = draw(rows, *spec["shape"], dtype=getattr(torch, spec["dtype"]))
        noise.append(value.movedim(0, spec.get("batch_axis", 0)).contiguous())

    (actual,) = torch.jit.load(folder / "model.pt")(torch.ones(rows, 4), *noise)

    expected = torch.cat([DRAWS[name](torch.ones(4, 4)) for _ in range(rows // 4)]).double()
    spread = float(expected.std())
    assert float(actual.double().mean()) == pytest.approx(float(expected.mean()), abs=0.08 * spread)
    assert float(actual.double().std()) == pytest.approx(spread, rel=0.08)


def network():
    return nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Dropout(0.5))


def test_dropout_stays_on_only_where_it_was_turned_on(export, recwarn):
    module = network().eval()
    module[0].train(), module[2].train()
    assert list(export(module, X, lift_noise=True)["input"]) == ["input", "noise.0"]
    assert not [warning for warning in recwarn if "dropout" in str(warning.message)]
    assert [part.training for part in module.modules()] == [False, True, False, True]

    with pytest.warns(
        UserWarning, match="in `2`, and the export turns it off.* samples, pass lift_noise=True"
    ):
        assert list(export(module, X)["input"]) == ["input"]
    with pytest.warns(UserWarning, match=r"call eval\(\) on the module and train\(\) on those layers"):
        assert list(export(network(), X, lift_noise=True)["input"]) == ["input"]


def test_noise_that_is_not_lifted_is_named_with_its_line(export):
    with refused(
        f"line {walk.__code__.co_firstlineno + 1}\n    return 0.9 * x + torch.randn_like(x)\nPass lift_"
    ):
        export(walk, X)
    with refused("draws noise in `poisson`"):
        export(lambda x: torch.poisson(x), X, lift_noise=True)
    with refused("lift_noise=True replaces only"):
        export(lambda x: torch.multinomial(x, 3), X, lift_noise=True)
    with refused("draws noise in TorchScript"):
        export(torch.jit.script(nn.Sequential(Walk())), X, lift_noise=True)


class Walk(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


def forced(x, position, noise):
    return {"x": 0.5 * x + position[:, None] + noise + torch.rand_like(x), "stop": x.sum(1) > 14}


def forced_loop(example, steps, rate=0.5):
    x = example[0]
    for position in range(steps):
        x = rate * x + position + torch.randn(x.shape) + torch.rand(x.shape)
        yield {"x": x.numpy()}


FORCED = {
    "feed": {"x": "x"},
    "inputs": {"position": Input(fill="step"), "noise": Input(fill="normal")},
    "outputs": {"stop": Output(done=True)},
    "lift_noise": True,
}


@pytest.mark.parametrize("sizes", [{}, {"max_batch": 1}, {"batch_sizes": [3]}])
def test_a_reference_loop_gives_its_draws_to_the_fills(export, folder, sizes):
    example = (X, torch.zeros(2), X)
    with refused("differs from the reference loop at step 1: output `x_next`"):
        export(forced, example, **FORCED, **sizes, reference=lambda *given: forced_loop(*given, rate=0.6))
    assert not folder.exists()
    assert export(forced, example, **FORCED, **sizes, reference=forced_loop)


def test_a_reference_loop_finds_a_feed_that_was_forgotten(export):
    module = nn.GRUCell(4, 4)

    def loop(example, steps):
        x, h = example
        return torch.stack([h := module(x, h) for _ in range(steps)])

    with refused("differs from the reference loop at step 2"):
        export(module, (X, X), reference=loop, check=False)
    assert export(module, (X, X), feed={"hx": "h"}, reference=loop)


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (lambda x, steps: [], "got none"),
        (lambda x, steps: [x + 1], "each of 5 steps, got 1"),
        (lambda x, steps: [{"a": x, "b": x}], "a dict with some of `y`; got dict with `a`, `b`"),
        (lambda x, steps: x, "with 2 rows on axis 0, got a tensor of shape [4]"),
        (lambda x: x, "reference failed: TypeError"),
        (
            lambda x, steps: [x + n + 1 for n in range(steps)],
            "would stop before step 4, where `x` is outside",
        ),
    ],
)
def test_an_unfit_reference_is_refused(export, loop, message):
    with refused(message):
        export(lambda x: x + 1, X, feed={"x": "y"}, inputs={"x": Input(range=(0, 3))}, reference=loop)
