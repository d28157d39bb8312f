"""Takes a step in whatever form it comes, and readies it for export."""

import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.jit._recursive import wrap_cpp_module
from torch.jit._script import RecursiveScriptModule

from .._options import ExportError
from .attributes import attributes, borrowed, contents, is_plain_object, is_sparse
from .errors import listed, warn


class FunctionModule(nn.Module):
    """A function as a module, whose children are the modules that it refers to."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function
        reserved = set(dir(self))
        for name, value in _referred(function).items():
            for path, held in contents(value, name):
                key = f"{path}_" if path in reserved else path.replace(".", "_")
                if isinstance(held, nn.Module):
                    self._modules[key] = held
                elif is_sparse(held):
                    self._buffers[key] = held
            # Any of these may hold state.
            if (is_plain_object(value) or isinstance(value, dict | list | deque)) and name not in reserved:
                vars(self)[name] = value

    def __deepcopy__(self, memo: object) -> "FunctionModule":
        if self._modules or self._buffers:
            raise TypeError("the function would go on using the original")
        return self


def as_module(step: object) -> nn.Module:
    if isinstance(step, ExportedProgram):
        return step.module()
    if isinstance(step, nn.Module):
        return _traceable(step)
    if inspect.isfunction(step) or inspect.ismethod(step) or isinstance(step, functools.partial):
        return FunctionModule(getattr(step, "_torchdynamo_orig_callable", step))
    raise ExportError(
        f"expected a torch.nn.Module, a function or an ExportedProgram, got {type(step).__name__}"
    )


def is_scripted(module: nn.Module) -> bool:
    """In whole or in part."""
    return any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())


def has_sparse(module: nn.Module) -> bool:
    return any(is_sparse(x) for _, x in contents(list(attributes(module).values()), into_objects=False))


def dropout_in_training(module: nn.Module) -> dict[str, bool]:
    """Each active dropout layer's name, and whether it was turned on within a module in eval mode."""
    roots = module.named_children() if isinstance(module, FunctionModule) else [("", module)]
    return {
        name: not getattr(root, "training", False)
        for prefix, root in roots
        for name, part in root.named_modules(prefix=prefix)
        if getattr(part, "training", False) and _has_dropout(part)
    }


def _has_dropout(part: nn.Module) -> bool:
    """A module that calls `functional.dropout` itself shows that only by keeping the rate."""
    rates = [x for name, x in vars(part).items() if name == "p" or "drop" in name]
    return any(isinstance(rate, float) and 0 < rate < 1 for rate in rates)


def warn_of_dropout(module: nn.Module, lift_noise: bool) -> None:
    layers = dropout_in_training(module)
    off = [name or "the module" for name, is_wanted in layers.items() if not (is_wanted and lift_noise)]
    if off:
        names = listed(off[:3]) + (f" and {len(off) - 3} more" if len(off) > 3 else "")
        steps = "" if any(layers.values()) else "call eval() on the module and train() on those layers, and "
        warn(
            f"dropout is in training mode in {names}, and the export turns it off. "
            f"To keep it, for Monte Carlo samples, {steps}pass lift_noise=True"
        )


@contextmanager
def prepared(module: nn.Module, keeps_dropout: bool = False) -> Iterator[None]:
    """Puts `module` in eval mode and takes `torch.compile` off its parts, then leaves it as it was."""
    kept = [name for name, is_wanted in dropout_in_training(module).items() if is_wanted and keeps_dropout]
    layers = [module.get_submodule(name) for name in kept]
    # A frozen module has no mode.
    flags = [(part, part.training) for part in module.modules() if hasattr(part, "training")]
    with borrowed(module):
        try:
            _set_modes([(part, False) for part, _ in flags])
            for layer in layers:
                layer.training = True
            for part in list(module.modules()):
                if not isinstance(part, torch.jit.ScriptModule):
                    vars(part).pop("_compiled_call_impl", None)
                    part._modules.update({k: _traceable(x) for k, x in part.named_children()})
                    # A trace can keep a sparse tensor only as a buffer.
                    for name in [name for name, value in vars(part).items() if is_sparse(value)]:
                        part._buffers[name] = vars(part).pop(name)
            yield
        finally:
            for layer in layers:
                layer.training = False
            _set_modes(flags)


def _set_modes(flags: list[tuple[nn.Module, bool]]) -> None:
    """Parents come first, since `train` also sets the children. A module may do more in it."""
    for part, training in flags:
        if part.training != training:
            try:
                part.train(training)
            except NotImplementedError:  # An exported graph's mode is part of the graph.
                part.training = training


def _traceable(module: Any) -> nn.Module:
    if isinstance(module, RecursiveScriptModule) and not hasattr(module, "_concrete_type"):
        # `torch.jit.freeze` leaves out what a trace needs to call it.
        module = wrap_cpp_module(module._c)
    plain: nn.Module = module._orig_mod if type(module).__name__ == "OptimizedModule" else module
    return plain


def _referred(function: Callable[..., Any]) -> dict[str, Any]:
    """The objects that it names."""
    named: dict[str, object] = {}
    if isinstance(function, functools.partial):
        named |= {f"argument{index}": value for index, value in enumerate(function.args)} | function.keywords
        function = function.func
    if isinstance(function, nn.Module):
        named["self"] = function
    elif inspect.ismethod(function):
        named["self"] = function.__self__
    elif inspect.isfunction(function):
        found = inspect.getclosurevars(function)
        defaults = {name: given.default for name, given in inspect.signature(function).parameters.items()}
        named |= {**found.globals, **found.nonlocals, **defaults}
    return named
