"""Finds the state and the noise that a module has, and that the caller has not mentioned."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from .._options import ExportError
from . import tree
from .attributes import attributes, borrowed, contents, is_dense, locate, replaced
from .errors import warn
from .noise import DrawWatcher, generator_state

Values = Mapping[str, Tensor]

# Far enough to cross a threshold, and to come round a short cycle.
_NUMBER_CHANGES: list[Callable[[Any], Any]] = [
    lambda x: x + 1,
    lambda x: x + 10**6,
    lambda x: x * 0,
    lambda x: x * 0 - 1,
]


def variations(values: Values) -> list[Values]:
    """An example is often zeros or ones, on which different steps agree. A module may refuse any of these."""

    def varied(floats: Callable[[Tensor], Tensor], integers: Callable[[Tensor], Tensor]) -> Values:
        return {
            name: (floats if x.is_floating_point() else integers)(x).to(x.dtype) for name, x in values.items()
        }

    def scaled(x: Tensor) -> Tensor:
        return 0.9 * x if x.any() else x + 0.1

    def other(x: Tensor) -> Tensor:
        # On a GPU, an index that is too large would end the process.
        return x * 0 if x.is_cuda else x == 0

    return [varied(scaled, lambda x: x), varied(lambda x: -scaled(x), lambda x: x), varied(scaled, other)]


def same(one: Any, other: Any) -> bool:
    ours, theirs = tree.tensors(one), tree.tensors(other)
    return len(ours) == len(theirs) and all(
        a is b or (a.shape == b.shape and torch.allclose(a, b.to(a), rtol=1e-3, atol=1e-5, equal_nan=True))
        for a, b in zip(ours, theirs, strict=True)
    )


def require_no_noise(module: nn.Module, call: Callable[[], Any], advice: str | None) -> None:
    """`advice` is for a draw that could be lifted. `call` must leave the generators moved on."""
    before = generator_state()
    with borrowed(module), DrawWatcher() as watcher:
        first = call()
    if watcher.found is None and generator_state() == before:
        return
    # Some modules draw and then ignore it, as for layer drop in eval mode.
    with borrowed(module):
        if same(first, call()):
            return
    if not (watcher.is_liftable and advice):
        advice = (
            "lift_noise=True replaces only Python's calls of randn, rand, normal, bernoulli, multinomial and "
            'dropout. Compute this from one of them, or from an input with fill="normal" or "uniform"'
        )
    where = watcher.found or "TorchScript"
    raise ExportError(
        f"two runs on the same inputs differ, since the step draws noise in {where}\n"
        f"{advice}; or pass check=False"
    )


def report_state(
    module: nn.Module, call: Callable[[Values], Any], values: Values, declared: Sequence[str], check: bool
) -> None:
    """State is what calls keep changing, unlike a cache, and what results depend on, unlike a log."""
    with borrowed(module):
        call(values)
        first, changed = _fingerprints(module), set()
        for given in (values, *variations(values)):
            with suppress(Exception):
                call(given)
                changed |= _differing(_fingerprints(module), first)
        found = _influential(module, call, values, [path for path in first if path in changed])
    if not found:
        return
    paths = ", ".join(f'"{path}"' for path in dict.fromkeys([*declared, *found]))
    problem = "two runs on the same inputs may differ, since the module keeps state between calls"
    advice = f"Pass state=[{paths}] to give each sequence its own"
    if check:
        raise ExportError(f"{problem}. {advice}")
    warn(f"{problem}. The saved program would freeze it, or share it among all clients. {advice}")


def _influential(
    module: nn.Module, call: Callable[[Values], Any], values: Values, candidates: list[str]
) -> list[str]:
    """Those whose value decides a result, or the next value of one that does."""
    if not candidates:
        return []

    def outcome() -> tuple[Any, dict[str, object]]:
        # Not the example, which may be zeros that hide a factor.
        with suppress(Exception), borrowed(module):
            return call(variations(values)[0]), _fingerprints(module)
        with borrowed(module):
            return call(values), _fingerprints(module)

    (expected, usual), decisive = outcome(), set()
    reached: dict[str, set[str]] = {}
    for path in candidates:  # It grows, by attributes that are written only now and then.
        reached[path] = set()
        for value in _changed_values(attributes(module)[path]):
            try:
                with replaced(*locate(module, path), value):
                    result, following = outcome()
            except Exception:  # Such as a position past the end of a table.
                decisive.add(path)
                break
            reached[path] |= _differing(following, usual)
            if not same(result, expected):
                decisive.add(path)
        candidates += sorted(reached[path] - {*candidates})
    for _ in candidates:
        decisive |= {path for path in candidates if reached[path] & decisive}
    return [path for path in candidates if path in decisive]


def _changed_values(value: Any) -> list[Any]:
    def changed(change: Callable[[Any], Any]) -> Any:
        def apply(x: Any) -> Any:
            if isinstance(x, bool) or (isinstance(x, Tensor) and x.dtype == torch.bool):
                return x == 0
            return change(x) if isinstance(x, int | float) or is_dense(x) else x

        with torch.no_grad():
            return tree.rebuild(value, "", {name: apply(leaf) for name, leaf in tree.walk(value, "")})

    if any(x.is_cuda and not x.is_floating_point() for x in tree.tensors(value)):
        return [changed(lambda x: x * 0)]
    return [changed(change) for change in _NUMBER_CHANGES]


def _fingerprints(module: nn.Module) -> dict[str, object]:
    return {
        path: [
            _fingerprint(x)
            for _, x in contents(value, into_objects=False)
            if isinstance(x, int | float) or is_dense(x)
        ]
        for path, value in attributes(module).items()
    }


def _fingerprint(value: Any) -> object:
    if not isinstance(value, Tensor) or value.is_quantized:
        return repr(value)
    if isinstance(value, nn.Parameter):
        return repr(value.detach().sum().item())  # Quicker, for all the weights.
    return value.shape, zlib.crc32(
        value.detach().resolve_conj().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    )


def _differing(one: Mapping[str, object], other: Mapping[str, object]) -> set[str]:
    return {path for path, fingerprint in one.items() if path in other and fingerprint != other[path]}
