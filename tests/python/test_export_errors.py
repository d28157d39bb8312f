"""What `export` refuses, and that it says why."""

import re

import pytest
import torch
from torch import nn

from stepserve import ExportError, Input, Output, Start

X = torch.ones(1, 4)
INDEX = torch.tensor([3])


def step(x, index):
    return {"y": x + index[:, None], "total": x.sum(1)}


def refused(message):
    return pytest.raises(ExportError, match=re.escape(message))


def start(example=X, **options):
    return Start(nn.Linear(4, 3), example, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feed": {"z": "y"}}, "there is no input `z`; the inputs are `x`, `index`"),
        ({"feed": {"x": "z"}}, "there is no output `z`; the outputs are `y`, `total`"),
        ({"feed": {"x": "total"}}, "float32 []; to append it to a window, use Input(window=0)"),
        ({"feed": {"index": "total"}}, "input `index` is int64 [], but output `total` is float32 []"),
        ({"feed": {"x": "y"}, "inputs": {"x": Input(fill="normal")}}, "takes no fill or per_step"),
        ({"feed": {"x": "y"}, "inputs": {"x": Input(window=1)}}, "window=1 is not an axis of shape [4]"),
        ({"inputs": {"z": Input()}}, "the inputs are `x`, `index`"),
        ({"inputs": {"x": {"init": "zeros"}}}, "expected a stepserve.Input, got dict"),
        ({"outputs": {"z": Output()}}, "the outputs are `y`, `total`"),
        ({"outputs": {"y": Output(done=True)}}, "done needs a bool"),
        ({"inputs": {"x": Input(required=True, init="zeros")}}, "it takes no fill or init"),
        ({"feed": {"x": "y"}, "inputs": {"x": Input(required=True)}}, "it cannot be fed back"),
        ({"outputs": {"y": Output(batch_axis=1)}}, "expected the batch on axis 1"),
        ({"outputs": {"y": Output(max_shape=[5])}}, "max_shape [5] does not fit shape [4]"),
        ({"output_names": ["y"]}, "expected a name for each of `y`, `total`, got `y`"),
        ({"output_names": ["y", "y"]}, "several outputs are named `y`"),
        ({"output_names": ["y", "steps_run"]}, "`steps_run` is an output that the server adds"),
        ({"format": "onnx"}, "expected one of `aoti`, `torchscript`, got 'onnx'"),
        ({"cpu_target": "avx2"}, "`x86-64-v3`, `x86-64-v4`, got 'avx2'"),
        ({"mode": "eval"}, "`inference`, `no_grad`, `grad`, got 'eval'"),
        ({"device": "meta"}, "expected one of `cpu`, `cuda`"),
        ({"max_batch": 0}, "max_batch: expected a whole number above 0"),
        ({"batch_sizes": [4, 2]}, "expected positive, rising numbers"),
        ({"batch_sizes": [2], "max_batch": 3}, "expected the largest of batch_sizes, 2, got 3"),
        ({"max_wait": 5}, 'a duration such as "5ms"'),
        ({"idle_timeout": "0s"}, "expected a duration above zero"),
        ({"ops": ["missing.so"]}, "missing.so"),
        ({"start": start()}, "give one an init out of `start.output`"),
        ({"start": start(), "inputs": {"x": Input(init="start.h")}}, "the start outputs are `output`"),
        ({"start": start(), "inputs": {"x": Input(init="start.output")}}, "`output` is float32 [3]"),
        ({"start": start({"x": X})}, "start: forward failed"),
        ({"start": start(inputs={"input": Input(per_step=True)})}, "are for the step"),
    ],
)
def test_bad_option_is_refused(export, options, message):
    with refused(message):
        export(step, (X, INDEX), **options)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("x", Input(batch_axis=2), "along axis 2, got shape [1, 4]"),
        ("x", Input(window=0), "a window needs a feed"),
        ("x", Input(init="ones"), "expected one of `zeros`, `example`, `start.NAME`"),
        ("x", Input(init=torch.ones(2, 4)), "init must be one row of shape [4]"),
        ("x", Input(init="start.x"), "needs start="),
        ("x", Input(shape=[1, 4]), "does not fit the example, which is [4] without its batch"),
        ("x", Input(shape=[-1]), "needs max_shape or pad_to"),
        ("x", Input(shape=[-1], max_shape=[3]), "expected the example within max_shape [3]"),
        ("x", Input(max_shape=[8]), "only where that has -1 or a name"),
        ("x", Input(shape=[-1], pad_to=[8]), "need pad"),
        ("x", Input(pad=0, pad_to=[8]), "pad_to needs a shape with one free dimension"),
        ("x", Input(shape=[-1], max_shape=[6], pad=0, pad_to=[8]), "goes past max_shape"),
        ("x", Input(fill="normal", init="zeros"), "takes no init"),
        ("x", Input(fill="normal", range=(0, 1)), "noise takes no range"),
        ("x", Input(fill="normal", shape=[-1], max_shape=[8]), "a fill needs a fixed shape"),
        ("x", Input(shape=["2d"], max_shape=[8]), "names that begin with a letter"),
        ("index", Input(pad=0, range=(1, 5)), "pad=0 is outside range (1, 5)"),
        ("index", Input(fill="normal"), "noise needs a floating-point dtype"),
        ("index", Input(pad=float("nan")), "int64 cannot hold pad=nan"),
        ("index", Input(range=(0, 2)), "range (0, 2), got shape [] with values from 3 to 3"),
        ("index", Input(range=(1, 5), init="zeros"), "expected init within"),
        ("index", Input(range=(5, 1)), "range must be (lowest, highest)"),
    ],
)
def test_bad_input_option_is_refused_by_name(export, name, options, message):
    with refused(message):
        export(step, (X, INDEX), inputs={name: options})


@pytest.mark.parametrize(
    ("function", "example", "message"),
    [
        (step, {"x": X}, "does not fit forward(x, index): missing a required argument: 'index'"),
        (step, (X.numpy(), INDEX), "input `x`: expected a tensor, got an array"),
        (step, (X, torch.tensor([1, 2])), "`x` has 1, `index` has 2"),
        (step, (X.to(torch.complex64), INDEX), "got complex64"),
        (lambda x: x @ x, X, "forward failed on example_inputs: RuntimeError"),
        (lambda x: x, 3, "holds no tensor"),
        (lambda x: None, X, "returned no tensor"),
        (lambda x: (x, "text"), X, "output `output.1`: expected a tensor, got str"),
        (lambda x: x.sum(), X, "expected one batch axis, got shape [] for a batch of 1"),
        (lambda x: x - x.mean(0), X, "depends on the other rows"),
        (lambda x: x + x[:1], torch.zeros(1, 4), "depends on the other rows"),
        (lambda x: x + torch.randn_like(x), X, "Pass lift_noise=True"),
        (lambda x: x + (len(x) > 16), X, "differs from eager PyTorch on a batch of 32"),
    ],
)
def test_unfit_module_or_example_is_refused(export, function, example, message):
    with refused(message):
        export(function, example)


def test_number_that_is_given_options_is_told_to_be_a_tensor(export):
    with refused("input `index`: expected a tensor with a batch axis, such as torch.tensor([0])"):
        export(step, (X, 0), inputs={"index": Input(fill="step")})


def test_branch_on_a_value_draws_a_warning_and_one_on_a_size_does_not(export):
    def branches(x):
        x = x + 1 if x.shape[1] == 4 else x
        return x * 0 if x.max() > 100 else x

    with pytest.warns(UserWarning, match="reads a tensor's value") as caught:
        export(branches, X)

    assert [warning.lineno for warning in caught] == [branches.__code__.co_firstlineno + 2]


@pytest.mark.filterwarnings("ignore:this reads a tensor's value")
def test_branch_that_a_later_step_takes_is_caught(export):
    with refused("differs from eager PyTorch on a batch of 1, step 3"):
        export(lambda x: x + 1 if x.max() < 2.5 else x * 0, X, feed={"x": "y"})


def test_size_that_the_trace_fixed_is_caught(export):
    with refused("with `x[0]` at 9"):
        export(lambda x: x.sum(1) / int(x.shape[1]), X, inputs={"x": Input(shape=[-1], max_shape=[9])})


def test_dimensions_that_must_agree_need_one_name(export):
    free = Input(shape=[-1], max_shape=[9])
    with refused("need the same name"):
        export(lambda a, b: a + b, (X, X), inputs={"a": free, "b": free})


def test_second_done_output_is_refused(export):
    with refused("only one output may be done, got `output.0`, `output.1`"):
        export(lambda x: (x > 0, x > 1), X, outputs={"output": Output(done=True)})


def test_window_of_unequal_tensors_is_refused(export):
    with refused("must hold equal tensors, got float32 [1, 4], float32 [1, 2]"):
        export(lambda frames: frames[0], [X, X[:, :2]], feed={"frames": "frame"})


def test_start_input_may_not_share_a_name_with_the_step(export):
    with refused("share `input`"):
        export(nn.ReLU(), X, start=start(), inputs={"input": Input(init="start.output")})


def test_check_can_be_turned_off_for_a_module_with_its_own_noise(export):
    assert export(lambda x: x + torch.randn_like(x), X, check=False)["program"] == "model.pt"
