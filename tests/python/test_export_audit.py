"""What `export` reports about the eager module's use of autograd, and the mode that it writes."""

import logging

import pytest
import torch
from torch import nn

from stepserve import ExportError

X = torch.ones(1, 100)
ROW_BYTES = 400


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        gate = x.sigmoid()
        ctx.save_for_backward(x, gate)
        return x * gate


class Sloppy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.x = x if ctx.needs_input_grad[0] else None
        return x * factor


class Round(torch.autograd.Function):
    """In the newer style, whose `forward` has no `ctx`."""

    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(100, 100)

    def forward(self, x):
        x = Swish.apply(Swish.apply(self.mix(x)))
        x = Sloppy.apply(x, 3.0)
        return {"y": x + Round.apply(x), "unfed": x.exp().exp()}


class Moody(nn.Module):
    """Runs under inference mode, but gives another result there."""

    def forward(self, x):
        y = x + 1
        return y * 2 if torch.ops.aten.is_inference(y) else y


class Descent(nn.Module):
    def forward(self, x):
        x = x.detach().requires_grad_(True)
        slope = torch.autograd.grad([x.square().sum()], [x])[0]
        assert slope is not None
        return x - 0.1 * slope


class Caching(nn.Module):
    """What it stores under inference mode cannot be written to outside it."""

    def forward(self, x):
        if not hasattr(self, "scratch") or torch.is_inference_mode_enabled():
            self.scratch = torch.zeros(100)
        return x + self.scratch.zero_()


def comments(folder):
    return "\n".join(
        line for line in (folder / "model.toml").read_text().splitlines() if line.startswith("#")
    )


def warnings_in(caplog):
    return "\n".join(record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING)


def test_custom_functions_are_named_with_what_they_save(export, folder, caplog):
    export(Custom(), X, feed={"x": "y"})

    for text in (warnings_in(caplog), comments(folder)):
        assert f"Swish, 2 calls a step, saves {4 * ROW_BYTES:,} bytes for backward." in text
        assert f"Sloppy, 1 call a step, keeps {ROW_BYTES} bytes as attributes of ctx." in text
        assert "Round, 1 call a step, saves no tensor of its own." in text
        # Those, and the linear layer's input. The graph of `unfed` dies with the step.
        assert f"would gain {6 * ROW_BYTES:,} bytes a step" in text
        assert "In your own loop, use inference." in text


def test_trace_holds_the_forward_code_of_custom_functions(export, folder):
    module, rows = Custom(), torch.randn(5, 100)
    export(module, X)

    torch.testing.assert_close(torch.jit.load(folder / "model.pt")(rows), tuple(module(rows).values()))
    assert type(Swish.apply(rows.requires_grad_()).grad_fn).__name__ == "SwishBackward"


def test_function_that_a_trace_cannot_inline_is_refused_with_the_fix(export):
    swish = Swish.apply
    with pytest.raises(ExportError, match=r"call it as Swish\.apply"):
        export(lambda x: swish(x), X)


def test_plain_module_is_audited_without_a_warning(export, folder, caplog):
    assert "mode" not in export(nn.Linear(100, 100), X, feed={"input": "y"})

    assert warnings_in(caplog) == ""
    assert f"would gain {ROW_BYTES} bytes a step" in comments(folder)
    assert "runs the saved program under inference" in comments(folder)


def test_module_that_fails_under_inference_mode_is_reported_and_left_to_auto(export, folder, caplog):
    assert "mode" not in export(Descent(), X, feed={"x": "y"})

    assert "inference: fails with RuntimeError" in warnings_in(caplog)
    assert "In your own loop, use grad." in warnings_in(caplog)
    assert "runs the saved program under grad" in comments(folder)


def test_mode_is_written_where_auto_would_choose_wrong_results(export, caplog):
    assert export(torch.jit.script(Moody()), X)["mode"] == "no_grad"
    assert "inference: differs from no_grad: output `output` in 100 of 100" in warnings_in(caplog)


def test_mode_is_not_written_where_the_trace_has_lost_the_difference(export, caplog):
    assert "mode" not in export(lambda x: x + torch.is_inference_mode_enabled(), X)
    assert "In your own loop, use no_grad." in warnings_in(caplog)


def test_mode_that_the_saved_program_cannot_take_is_refused(export):
    with pytest.raises(ExportError, match=r'under no_grad, the saved program fails with .*; use "grad"'):
        export(Descent(), X, mode="no_grad")


def test_module_whose_graph_cannot_be_measured_is_still_exported(export, folder):
    export(lambda x: torch.add(x, 1, out=torch.empty_like(x)), X, feed={"x": "y"})
    assert "Its graph was not measured" in comments(folder)


def test_audit_leaves_no_inference_tensor_on_the_module(export, caplog):
    export(Caching(), X)
    assert warnings_in(caplog) == ""


def test_audit_is_off_with_the_check(export, folder, caplog):
    export(Custom(), X, check=False)
    assert (comments(folder), warnings_in(caplog)) == ("", "")
