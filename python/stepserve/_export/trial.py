"""Runs the module on its example, to find its state and its noise."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._options import ExportError
from . import tree
from .attributes import attributes, borrowed, tensors_in
from .errors import explained, warn
from .noise import Draw, DrawWatcher, Recorder, generator_state
from .state import StateAttribute, leaves, locate, replaced
from .step import Step

_COMPARED_STEPS = 3


@dataclass(frozen=True)
class Trial:
    """The module's first call."""

    step: Step
    result: Any
    state: dict[str, Tensor]
    """As it was before the call, in the shapes that it had after."""
    next_state: dict[str, Tensor]
    draws: list[Draw]
    differentiates: bool


def try_example(
    step: Step, values: Mapping[str, Tensor], paths: Sequence[str], lift_noise: bool, check: bool
) -> Trial:
    """`step` has no state yet, and `paths` are the attributes that the caller says hold it."""
    recorders: list[Recorder] = []

    def call(step: Step, values: Mapping[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
        recorders.append(Recorder())
        fresh = {name: tensor.detach().clone() for name, tensor in values.items()}
        # Any noise that is not lifted is the same in each call.
        with torch.random.fork_rng(devices=_gpus(values)):
            result, state = step.call(fresh, recorders[-1] if lift_noise else None)
        return _detached(result, step.constants), _detached(state, {})

    module, varied = step.module, _varied(values)
    with explained("forward failed on example_inputs"), torch.enable_grad(), _GradWatcher() as watcher:
        first = {path: _copy_of_state(module, path) for path in paths}
        with borrowed(module):
            own_steps = _run_unchanged(module, first, lambda: call(step, varied)[0])[0] if paths else []
        recorders.clear()
        # This leaves flags and caches as they are in a module that is in use.
        results, states, in_place = _run_unchanged(module, first, lambda: call(step, values)[0])
    declared = [StateAttribute(path, states[0][path], path in in_place) for path in paths]
    step = step.with_state(declared)
    state = {name: x for each in declared for name, x in _first_state(each, first[each.path]).items()}
    following = {name: x for path in paths for name, x in leaves(path, states[0][path]).items()}
    differentiates = watcher.seen or _scripted_grad(module)
    trial = Trial(step, results[0], state, following, recorders[0].draws, differentiates)

    with explained("forward failed when called again"), torch.set_grad_enabled(differentiates):
        if check:
            with borrowed(module):
                _require_no_noise(step, {**values, **state}, lift_noise)
        with borrowed(module):
            _report_hidden_state(module, lambda given: call(step, {**given, **state}), values, paths, check)
        for expected in own_steps:
            result, next_state = call(step, {**varied, **state})
            _require_same_step(result, expected, state, next_state)
            state = next_state
    return trial


def _varied(values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """An example is often zeros or ones, on which different steps agree."""
    return {
        name: (0.9 * x if x.any() else x + 0.1) if x.is_floating_point() else x for name, x in values.items()
    }


def _gpus(values: Mapping[str, Tensor]) -> list[torch.device]:
    return list({tensor.device for tensor in values.values() if tensor.is_cuda})


def _detached(result: Any, constants: Mapping[str, Tensor]) -> Any:
    """A copy, since a result may be state that the next call writes into. Constants keep their identity."""
    kept = {id(tensor) for tensor in constants.values()}
    return tree.map_tensors(lambda x: x if id(x) in kept else x.detach().clone(), result)


def _copy_of_state(module: nn.Module, path: str) -> Any:
    owner, name = locate(module, path)
    value = getattr(owner, name, None)
    if isinstance(owner, torch.jit.ScriptModule) and not isinstance(value, Tensor | None):
        raise ExportError(
            f"state `{path}`: expected a tensor in a scripted module, got {type(value).__name__}"
        )
    return _as_tensors(value)


def _as_tensors(value: Any) -> Any:
    return torch.tensor(value) if isinstance(value, int | float) else _detached(value, {})


def _run_unchanged(
    module: nn.Module, first: Mapping[str, Any], call: Callable[[], Any]
) -> tuple[list[Any], list[dict[str, Any]], set[str]]:
    """Steps as the user's loop would. Returns each result and state, and the state written in place."""
    given = _detached(dict(first), {})
    places = {path: locate(module, path) for path in first}
    results, states = [], []
    with ExitStack() as stack:
        for path, (owner, name) in places.items():
            if not isinstance(owner, torch.jit.ScriptModule):
                stack.enter_context(replaced(owner, name, given[path]))
            elif hasattr(owner, name):
                setattr(owner, name, given[path])
        in_place: set[str] = set()
        for _ in range(_COMPARED_STEPS if first else 1):
            held = [
                (path, x, x._version) for path, at in places.items() for x in tensors_in(getattr(*at, None))
            ]
            results.append(call())
            in_place |= {path for path, tensor, version in held if tensor._version != version}
            following = {path: getattr(*at, None) for path, at in places.items()}
            # `+=` on a number writes in place once that is a tensor.
            in_place |= {path for path, value in following.items() if isinstance(value, int | float)}
            states.append({path: _as_tensors(value) for path, value in following.items()})
    for path, value in states[0].items():
        if not tensors_in(value):
            known = [key for key, held in attributes(module).items() if tensors_in(held)]
            raise ExportError(
                f"state `{path}`: expected tensors there after a call, got {type(value).__name__}; "
                f"the attributes that hold tensors are {known[:20]}"
            )
    return results, states, in_place


def _first_state(attribute: StateAttribute, before: Any) -> dict[str, Tensor]:
    """State that the module makes in its first call is taken for zeros, and `try_example` tests that."""
    given, state = leaves(attribute.path, before), {}
    for name, after in leaves(attribute.path, attribute.layout).items():
        value = given[name] if name in given and given[name].numel() else torch.zeros_like(after)
        try:
            state[name] = value.to(after).broadcast_to(after.shape).contiguous()
        except RuntimeError:
            raise _changed_shape(name, value, after) from None
    return state


def _changed_shape(name: str, before: Tensor, after: Tensor) -> ExportError:
    return ExportError(
        f"state `{name}` must keep its shape, but a call took it from {list(before.shape)} to "
        f"{list(after.shape)}. If an earlier run left it so, reset the module before the export"
    )


def _require_same_step(
    result: Any, expected: Any, state: Mapping[str, Tensor], next_state: Mapping[str, Tensor]
) -> None:
    if state.keys() != next_state.keys():
        raise ExportError(f"state must keep its tensors, but a call took {list(state)} to {list(next_state)}")
    for name, before in state.items():
        if before.shape != next_state[name].shape:
            raise _changed_shape(name, before, next_state[name])
    if not _same(result, expected):
        raise ExportError(
            "state: fed back from its first value, it does not give the module's own results. State that is "
            "None or empty starts as zeros; if the module starts it otherwise, set it before the export"
        )


def _same(one: Any, other: Any) -> bool:
    pairs = list(itertools.zip_longest(tensors_in(one), tensors_in(other)))
    return all(
        a is b
        or (
            (a is not None and b is not None and (a.shape, a.dtype) == (b.shape, b.dtype))
            and torch.allclose(a, b, rtol=1e-3, atol=1e-5, equal_nan=True)
        )
        for a, b in pairs
    )


def _require_no_noise(step: Step, values: Mapping[str, Tensor], lift_noise: bool) -> None:
    results = []
    with torch.random.fork_rng(devices=_gpus(values)):
        before = generator_state()
        with DrawWatcher() as watcher, borrowed(step.module):
            results.append(
                _detached(step.call(_detached(values, {}), Recorder() if lift_noise else None), {})
            )
        if watcher.found is None and generator_state() == before:
            return
        # Some modules draw and then ignore it, as for layer drop in eval mode.
        if _same(results[0], step.call(_detached(values, {}), Recorder() if lift_noise else None)):
            return
    if watcher.is_liftable and not lift_noise:
        advice = "Pass lift_noise=True, and the server supplies it from each sequence's seed"
    else:
        advice = (
            "lift_noise=True replaces only Python's calls of randn, rand, normal, bernoulli, multinomial and "
            'dropout. Compute this from one of them, or from an input with fill="normal" or "uniform"'
        )
    where = watcher.found or "TorchScript"
    raise ExportError(
        f"two runs on the same inputs differ, since the step draws noise in {where}\n"
        f"{advice}; or pass check=False"
    )


def _report_hidden_state(
    module: nn.Module,
    call: Callable[[Mapping[str, Tensor]], Any],
    values: Mapping[str, Tensor],
    declared: Sequence[str],
    check: bool,
) -> None:
    """State is what every call writes, unlike a cache, and what later results depend on, unlike a log."""
    call(values)
    before = _marks(module)
    expected = call(values)
    after = _marks(module)
    written = [
        path
        for path, marks in after.items()
        if path not in declared and [mark for mark, _ in marks] != [mark for mark, _ in before.get(path, [])]
    ]
    if not written:
        return
    # Only the example is known to be valid.
    for other in (_varied(values), {name: x * 0 for name, x in values.items()}):
        with suppress(Exception):
            once = call(other)
            if not (_same(call(values), expected) and _same(call(other), once)):
                break
    else:
        return
    paths = ", ".join(f'"{path}"' for path in [*declared, *written])
    problem = "two runs on the same inputs differ, since the module keeps state between calls"
    advice = f"Pass state=[{paths}] to give each sequence its own"
    if check:
        raise ExportError(f"{problem}. {advice}")
    warn(f"{problem}. The saved program would freeze it, or share it among all clients. {advice}")


def _marks(module: nn.Module) -> dict[str, list[tuple[object, object]]]:
    """What changes when an attribute is written. Each value is kept, so that no other gets its id."""
    return {
        path: [
            (
                (id(leaf), 0 if leaf.is_inference() else leaf._version) if isinstance(leaf, Tensor) else leaf,
                leaf,
            )
            for _, leaf in tree.walk(value, "")
            if isinstance(leaf, Tensor | int | float)
        ]
        for path, value in attributes(module).items()
    }


class _GradWatcher(TorchFunctionMode):
    seen = False

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.seen |= func is torch.autograd.grad
        return func(*args, **(kwargs or {}))


def _scripted_grad(module: nn.Module) -> bool:
    """TorchScript runs outside Python, where the watcher cannot see it."""
    return any(
        "aten::grad(" in str(part.inlined_graph)
        for part in module.modules()
        if isinstance(part, torch.jit.ScriptModule) and hasattr(part, "inlined_graph")
    )
