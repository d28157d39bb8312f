"""Batches a module that takes one row, with `torch.vmap` and rules for what that alone refuses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_batchedtensor
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .cells import PlainCells
from .flat import FlatModule

_MOST_PATHS = 16
_SYMBOLIC = (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_PRODUCTS = {"mm", "matmul", "__matmul__", "spmm", "dsmm", "_sparse_mm"}
_IN_PLACE = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow", "and", "or", "xor")}


def vmapped(flat: FlatModule) -> Callable[..., tuple[Tensor, ...]]:
    """For tracing only."""
    batched = torch.vmap(lambda *row: _every_path(flat, row), tuple(spec.batch_axis for spec in flat.inputs))

    def run(*tensors: Tensor) -> tuple[Tensor, ...]:
        # The fused kernels of attention have no batching rule.
        with sdpa_kernel(SDPBackend.MATH):
            return tuple(value.contiguous() for value in batched(*tensors))

    return run


def _every_path(flat: FlatModule, row: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Rows may take different sides of an `if`, so each side is computed and each row picks its own."""
    pending, chosen = [_Path([], [], {})], None
    for _ in range(_MOST_PATHS):
        rules = _Rules(pending.pop(), pending)
        try:
            with rules, PlainCells():
                values = flat.run_row(*row)
        except Exception:
            # A path on which the module itself raises is a test of its inputs, which no program can keep.
            if rules.has_failed or not rules.conditions or not (pending or chosen):
                raise
        else:
            values = tuple(map(rules.current, values))
            if chosen is not None:
                taken = reduce(torch.logical_and, rules.conditions)
                values = tuple(torch.where(taken, new, old) for new, old in zip(values, chosen, strict=True))
            chosen = values
        if not pending and chosen is not None:
            return chosen
    raise RuntimeError(f"the step's tests of tensors' values give more than {_MOST_PATHS} paths through it")


@dataclass(frozen=True)
class _Path:
    """A way through the step, up to its latest branch."""

    results: list[Any]
    """Of each call so far. They are given again, so that paths share the work before a branch."""
    conditions: list[Tensor]
    copies: dict[int, tuple[Tensor, Tensor]]
    """By id, each tensor whose place a copy has taken, and that copy."""


class _Rules(TorchFunctionMode):
    def __init__(self, path: _Path, pending: list[_Path]) -> None:
        super().__init__()
        self._results, self.conditions, self._copies = path.results, path.conditions, path.copies
        self._pending = pending
        self._calls = 0
        self.has_failed = False

    def current(self, tensor: Tensor) -> Tensor:
        while id(tensor) in self._copies:
            tensor = self._copies[id(tensor)][1]
        return tensor

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if self._calls == len(self._results):
            try:
                if self._copies:
                    args, kwargs = tree_map_only(Tensor, self.current, (args, kwargs))
                self._results.append(self._call(func, list(args), kwargs or {}))
            except Exception:
                self.has_failed = True
                raise
        self._calls += 1
        return self._results[self._calls - 1]

    def _call(self, func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        name, given = getattr(func, "__name__", ""), tree_leaves((args, kwargs))
        batched = [x for x in given if isinstance(x, Tensor) and is_batchedtensor(x)]
        writes = (
            name in _IN_PLACE or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        )
        if writes and args and isinstance(args[0], Tensor):
            args[0] = self._writable(args[0], batched)
        if not batched and not any(isinstance(x, _SYMBOLIC) for x in given):
            # It is the same for every row and step, such as a graph's degrees, so it is worked out now.
            with _now():
                return func(*args, **kwargs)
        if batched and name == "__bool__":
            return self._branch(args[0].reshape(()).bool())
        if batched and name in ("__repr__", "__format__"):
            return "a tensor"
        if name == "__getitem__" and _is_row_index(args[1]):
            # It may be out of bounds for the rows that take another path.
            index = reduce(lambda index, taken: index * taken, self.conditions, args[1])
            # PyTorch would read the number in it.
            return args[0][index[None]][0]
        if name in _PRODUCTS and args[0].layout != torch.strided and not is_batchedtensor(args[0]):
            return _sparse_product(*args)
        return _REPLACEMENTS.get(func, func)(*args, **kwargs)

    def _writable(self, target: Tensor, batched: Sequence[Tensor]) -> Tensor:
        """Rows cannot write into a tensor that they share, nor a path into one that others share."""
        if batched and not is_batchedtensor(target):
            copy = batched[0].new_zeros(target.shape, dtype=target.dtype) + target
        elif self.conditions:
            copy = self._call(torch.clone, [target], {})
        else:
            return target
        self._copies[id(target)] = (target, copy)
        return copy

    def _branch(self, condition: Tensor) -> bool:
        self._pending.append(
            _Path([*self._results, False], [*self.conditions, ~condition], dict(self._copies))
        )
        self.conditions.append(condition)
        return True


@contextmanager
def _now() -> Iterator[None]:
    """Runs the block on real tensors, and records none of it."""
    with disable_proxy_modes_tracing(), unset_fake_temporarily():
        yield


def _sparse_product(matrix: Tensor, dense: Tensor) -> Tensor:
    with _now():
        entries = matrix.to_sparse().coalesce()
        rows, columns = (index.clone() for index in entries.indices())
        weights = entries.values().view(-1, *[1] * (dense.ndim - 1)).clone()
    return _index_add_(dense.new_zeros(len(matrix), *dense.shape[1:]), 0, rows, weights * dense[columns])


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
