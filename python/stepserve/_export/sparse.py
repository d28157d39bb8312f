"""Products with a constant sparse matrix as dense operators, for AOTInductor and `torch.vmap`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch._C._functorch import is_batchedtensor
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .attributes import is_sparse

_PRODUCTS = {"mm", "matmul", "__matmul__", "spmm", "dsmm", "_sparse_mm"}


class DenseProducts(TorchFunctionMode):
    """For recording only."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if not any(map(is_sparse, tensors)):
            return func(*args, **(kwargs or {}))
        if not any(is_batchedtensor(x) or isinstance(x, FakeTensor) for x in tensors):
            with unrecorded():
                return func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name not in _PRODUCTS or len(args) != 2 or all(map(is_sparse, args)):
            raise RuntimeError(f"`{name}` takes a sparse tensor, and only a matrix product may")
        left, right = args
        if not is_sparse(left):
            return _product(right, left[..., None], is_transposed=True)[..., 0]
        if right.ndim == 1:
            return _product(left, right[:, None], is_transposed=False)[:, 0]
        return _product(left, right, is_transposed=False)


@contextmanager
def unrecorded() -> Iterator[None]:
    """Runs the block on real tensors, in the middle of a recording."""
    with disable_proxy_modes_tracing(), unset_fake_temporarily():
        yield


def _product(matrix: Tensor, dense: Tensor, is_transposed: bool) -> Tensor:
    with unrecorded():
        entries = (matrix.to_sparse().t() if is_transposed else matrix.to_sparse()).coalesce()
        rows, columns = (index.clone() for index in entries.indices())
        weights, size = entries.values()[:, None].clone(), entries.shape[0]
    terms = weights * dense.index_select(-2, columns)
    total = terms.new_zeros(*dense.shape[:-2], size, dense.shape[-1])
    return total.scatter_add(-2, rows[:, None].expand_as(terms), terms)
