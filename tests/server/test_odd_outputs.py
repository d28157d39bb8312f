"""Tensors that a program may return although they have no memory to read."""

import numpy as np
import pytest
import torch
from torch import nn

from server.calls import assert_names, assert_same, infer, normal
from server.folders import write_model
from server.refusals import refusal


class Flat(nn.Module):
    """Autograd knows that this derivative is zero everywhere, and allocates nothing for it."""

    tensors = """
        input = [{ name = "x", dtype = "float32", shape = [3] }]
        output = [{ name = "slope", dtype = "float32", shape = [3] }]
    """

    def forward(self, x):
        x.requires_grad_(True)
        (slope,) = torch.autograd.grad([x.sgn().sum()], [x])
        assert slope is not None
        return slope


class Meta(nn.Module):
    tensors = Flat.tensors

    def forward(self, x):
        return x.to("meta")


@pytest.fixture(scope="module")
def models(folder):
    write_model(folder / "flat", Flat(), max_batch=2)


def test_derivative_that_has_no_storage_is_sent_as_zeros(client):
    assert Flat()(torch.ones(1, 3))._is_zerotensor()
    assert_same(infer(client, "flat", {"x": normal(1, 2, 3)})["slope"], np.zeros((2, 3), np.float32))


def test_tensor_that_has_only_a_shape_is_refused(tmp_path):
    assert_names(refusal(write_model(tmp_path / "meta", Meta())), "dense tensors")
