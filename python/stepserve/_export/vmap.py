"""Batches a module that takes one row, with `torch.vmap` and rules for what that alone refuses."""

import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_batchedtensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .._options import ExportError
from .attributes import attributes, is_dense
from .cells import PlainCells
from .errors import calling_line, listed
from .flat import FlatModule
from .sparse import DenseProducts, unrecorded

_MOST_PATHS = 16
_TOO_MANY_PATHS = f"the step's tests of tensors' values give more than {_MOST_PATHS} paths through it"
_SYMBOLIC = (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}
_RESHAPES_IN_PLACE = {"squeeze_", "unsqueeze_", "transpose_", "t_", "resize_"}

_Site = tuple[str, int, str]
"""A file, a line, and the function that is called there."""


class Restart(BaseException):
    """The recording must begin again. No `except Exception` in the module may stop this."""


def vmapped(flat: FlatModule) -> Callable[..., tuple[Tensor, ...]]:
    """For recording only. It may raise `Restart`, and gets further each time."""
    per_row: set[_Site] = set()
    axes = tuple(spec.batch_axis for spec in flat.inputs)
    batched = torch.vmap(lambda *row: _every_path(flat, _Rules(row[0], per_row), row), axes)

    def run(*tensors: Tensor) -> tuple[Tensor, ...]:
        # The fused kernels of attention have no batching rule.
        with sdpa_kernel(SDPBackend.MATH):
            return tuple(value.contiguous() for value in batched(*tensors))

    return run


def _every_path(flat: FlatModule, rules: "_Rules", row: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Rows may take different sides of an `if`, so each side is computed and each row picks its own."""
    chosen, writes = None, []
    for _ in range(_MOST_PATHS):
        before = attributes(flat.step.module)
        try:
            with rules, PlainCells(), DenseProducts():
                values = flat.run_row(*row)
        except (AssertionError, RuntimeError, ValueError) as error:
            # A path on which the module itself raises is a test of its inputs, which no program can keep.
            is_ours = rules.has_failed or isinstance(error, ExportError)
            if is_ours or not rules.path.conditions or not (rules.pending or chosen):
                raise
        else:
            after = attributes(flat.step.module)
            writes.append({path for path, value in after.items() if value is not before.get(path)})
            if paths := writes[0] ^ writes[-1]:
                raise ExportError(
                    f"the step sets {listed(sorted(paths))} on one side of an `if`; add that to `state`"
                )
            if chosen is not None:
                taken = reduce(torch.logical_and, rules.path.conditions)
                pairs = zip(values, chosen, strict=True)
                values = tuple(torch.where(taken, new.to(old.device), old) for new, old in pairs)
            # Copies, since the next path begins by undoing this one's writes.
            chosen = tuple(value.clone() for value in values) if rules.pending else values
        if not rules.pending and chosen is not None:
            return chosen
        rules.begin_next_path()
    raise RuntimeError(_TOO_MANY_PATHS)


@dataclass(frozen=True)
class _Path:
    """A way through the step, up to its latest branch."""

    results: list[Any]
    """Of each call so far. They are given again, so that paths share the work before a branch."""
    conditions: list[Tensor]
    writes: int
    """The length of the undo log at that branch."""


class _Rules(TorchFunctionMode):
    """A call on nothing but constants, such as finding a graph's degrees, is worked out and not recorded.

    If its result later needs a value for each row, its site goes into `per_row`, with a restart.
    """

    def __init__(self, any_row: Tensor, per_row: set[_Site]) -> None:
        super().__init__()
        self._any_row, self._per_row = any_row, per_row
        self.path = _Path([], [], 0)
        self.pending: list[_Path] = []
        self.has_failed = False
        self._calls = 0
        self._undo: list[tuple[Tensor, Tensor]] = []
        self._sites: dict[int, tuple[_Site, Tensor]] = {}
        """Where each constant's storage was made. The tensor keeps its address from being used again."""
        self._recorded: set[int] = set()
        """The storages of constants that the graph refers to."""

    def begin_next_path(self) -> None:
        self.path, self._calls = self.pending.pop(), 0
        while len(self._undo) > self.path.writes:
            target, before = self._undo.pop()
            target.copy_(before)

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if self._calls == len(self.path.results):
            try:
                self.path.results.append(self._call(func, args, kwargs or {}))
            except Exception:
                self.has_failed = True
                raise
        self._calls += 1
        return self.path.results[self._calls - 1]

    def _call(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, given = getattr(func, "__name__", ""), tree_leaves((args, kwargs))
        is_batched = any(isinstance(x, Tensor) and is_batchedtensor(x) for x in given)
        is_constant = not is_batched and not any(isinstance(x, _SYMBOLIC) for x in given)
        writes = (
            name in _IN_PLACE or kwargs.get("inplace") or (name.endswith("_") and not name.endswith("__"))
        )
        if isinstance(target := args[0] if writes and args else kwargs.get("out"), Tensor):
            self._prepare_write(name, target, is_constant)
        if not is_batched:
            return self._call_unbatched(func, args, kwargs, is_constant)
        self._recorded.update(_storage(x) for x in given if _is_shared(x))
        if name == "__bool__":
            return self._branch(args[0].reshape(()) != 0)
        if name in ("__repr__", "__format__"):
            return "a tensor"
        if name == "__getitem__" and _is_row_index(args[1]):
            # It may be out of bounds for the rows that take another path.
            index = reduce(lambda index, taken: index * taken, self.path.conditions, args[1])
            # PyTorch would read the number in it.
            return args[0][index[None]][0]
        return _REPLACEMENTS.get(func, func)(*args, **kwargs)

    def _call_unbatched(
        self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], is_constant: bool
    ) -> Any:
        site = (*calling_line(sys._getframe(3)), getattr(func, "__name__", ""))
        with unrecorded() if is_constant else nullcontext():
            result = func(*args, **kwargs)
        if site in self._per_row:
            return tree_map_only(
                Tensor, lambda x: self._any_row.new_zeros(x.shape, dtype=x.dtype) + x, result
            )
        given = {_storage(x) for x in tree_leaves((args, kwargs)) if is_dense(x)}
        self._recorded.update(() if is_constant else given)
        for tensor in filter(is_dense, tree_leaves(result)):
            if _storage(tensor) not in given:
                self._sites[_storage(tensor)] = (site, tensor)
        return result

    def _prepare_write(self, name: str, target: Tensor, is_constant: bool) -> None:
        if is_batchedtensor(target):
            if self.pending and name in _RESHAPES_IN_PLACE:
                raise RuntimeError(f"`{name}` after a test of a tensor's value cannot be undone")
            if self.pending:
                self._undo.append((target, target.clone()))
        elif not is_constant or self.pending or _storage(target) in self._recorded:
            if _storage(target) not in self._sites:
                raise RuntimeError("the step writes into a tensor that all rows share")
            self._per_row.add(self._sites[_storage(target)][0])
            raise Restart

    def _branch(self, condition: Tensor) -> bool:
        results, conditions = self.path.results, self.path.conditions
        if len(conditions) >= _MOST_PATHS:
            raise RuntimeError(_TOO_MANY_PATHS)
        self.pending.append(_Path([*results, False], [*conditions, ~condition], len(self._undo)))
        conditions.append(condition)
        return True


def _is_shared(value: Any) -> bool:
    return is_dense(value) and not is_batchedtensor(value)


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _is_row_index(index: object) -> bool:
    return (
        isinstance(index, Tensor)
        and is_batchedtensor(index)
        and index.ndim == 0
        and index.dtype in (torch.int32, torch.int64)
    )


def _index_add_(input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    shape = [-1 if axis == dim % input.ndim else 1 for axis in range(input.ndim)]
    return input.scatter_add_(dim, index.long().view(shape).expand_as(source), source * alpha)


def _index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    return input + _index_add_(source.new_zeros(input.shape), dim, index, source, alpha)


# PyTorch batches these with a loop over the rows.
_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    Tensor.index_add_: _index_add_,
    Tensor.index_add: _index_add,
    torch.index_add: _index_add,
}
