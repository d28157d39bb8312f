"""Matches example inputs to `forward`, and converts between its arguments and named tensors."""

import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from inspect import BoundArguments, Parameter, Signature
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._options import ExportError
from . import tree


class Arguments:
    """One call of `forward`. Whatever is not a tensor is a constant of the program."""

    def __init__(self, module: nn.Module, example: object) -> None:
        self._bound = _bind(_signature(module), example)
        self._names = {key: self._name(key) for key in self._bound.arguments}

    def leaves(self, whole: Collection[str] = ()) -> Iterator[tuple[str, Any]]:
        for key, value in self._bound.arguments.items():
            yield from tree.walk(value, self._names[key], whole)

    def tensors(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for name, leaf in self.leaves():
            if isinstance(leaf, np.ndarray):
                raise ExportError(f"input `{name}`: expected a tensor, got an array; use torch.from_numpy")
            if isinstance(leaf, Tensor):
                if name in found:
                    raise ExportError(f"two inputs are named `{name}`; rename one")
                found[name] = leaf
        if not found:
            raise ExportError("example_inputs holds no tensor")
        return found

    def resolve(self, name: str) -> str:
        """An argument that lends its keys still answers to its name: `state.h` is `h`, and `state` all."""
        root, _, rest = name.partition(".")
        lends = self._names.get(root) == "" and not tree.under(root, dict(self.leaves()))
        return rest if lends else name

    def require_tensors(self, names: Iterable[str]) -> None:
        """A step index is often written as a plain number, which would be saved as a constant."""
        leaves = dict(self.leaves())
        for name in names:
            if isinstance(leaf := leaves.get(self.resolve(name)), int | float):
                raise ExportError(
                    f"input `{name}`: expected a tensor with a batch axis, such as torch.tensor([{leaf}]), "
                    f"got the constant {leaf}"
                )

    def call(self, module: nn.Module, values: Mapping[str, Any]) -> Any:
        """Calls `module` with `values` in place of the parts of the example that they name."""
        bound = self._bound.signature.bind_partial()
        for key, value in self._bound.arguments.items():
            bound.arguments[key] = tree.rebuild(value, self._names[key], values)
        return module(*bound.args, **bound.kwargs)

    def _name(self, key: str) -> str:
        """A dict that is the only argument lends its keys as they are: `frames`, not `batch.frames`."""
        arguments = self._bound.arguments
        if self._bound.signature.parameters[key].kind is Parameter.VAR_KEYWORD:
            return ""
        others = (leaf for k, value in arguments.items() if k != key for _, leaf in tree.walk(value, k))
        alone = not any(isinstance(leaf, Tensor) for leaf in others)
        return "" if alone and tree.is_record(arguments[key]) else key


def _signature(module: nn.Module) -> Signature:
    forward: Any = module.forward
    if not isinstance(forward, torch.ScriptMethod):
        return inspect.signature(forward)
    return Signature(
        [
            Parameter(
                argument.name,
                Parameter.POSITIONAL_OR_KEYWORD,
                default=argument.default_value if argument.has_default_value() else Parameter.empty,
                annotation=str(argument.type),
            )
            for argument in forward.schema.arguments[1:]
        ]
    )


def _bind(signature: Signature, example: Any) -> BoundArguments:
    """Takes the first reading of `example` that `forward` accepts."""
    readings: list[tuple[Any, Any]] = [((example,), {})]
    is_tensordict = hasattr(example, "batch_size")
    if type(example) is tuple:
        readings.insert(0, (example, {}))
    elif isinstance(example, list):
        readings.append((example, {}))
    elif isinstance(example, Mapping) and not is_tensordict and not _wants_whole(signature, example):
        readings.insert(0, ((), example))
    reasons = []
    for args, kwargs in readings:
        try:
            return signature.bind(*args, **kwargs)
        except TypeError as error:
            reasons.append(error)
    raise ExportError(f"example_inputs does not fit forward({', '.join(signature.parameters)}): {reasons[0]}")


def _wants_whole(signature: Signature, example: Mapping[Any, object]) -> bool:
    """`forward(self, frames: dict)` wants `{"frames": [...]}` itself, though it would bind as keywords."""
    first = next(iter(signature.parameters.values()), None)
    if first is None or isinstance(example.get(first.name), Mapping):
        return False
    annotation = str(first.annotation).lower()
    return first.kind is not Parameter.VAR_KEYWORD and ("dict" in annotation or "mapping" in annotation)
