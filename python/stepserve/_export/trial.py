"""Runs the module on its example, to find its state and its noise."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._options import ExportError
from . import hidden, tree
from .attributes import attributes, borrowed, child, contents, is_dense, locate, replaced
from .errors import explained, listed
from .hidden import Values
from .noise import Draw, Recorder
from .state import StateAttribute, as_tensors, leaves
from .step import Step

_COMPARED_STEPS = 3


@dataclass(frozen=True)
class Trial:
    """The module's first call."""

    step: Step
    result: Any
    state: dict[str, Tensor]
    """As it was before the call, in the shapes that it came to have."""
    draws: list[Draw]
    differentiates: bool


def try_example(
    step: Step,
    values: Values,
    paths: Sequence[str],
    positions: Collection[str],
    lift_noise: bool,
    check: bool,
    is_start: bool,
) -> Trial:
    """`step` has no state yet, and `paths` are the attributes that the caller says hold it.

    `positions` are the inputs that count steps, and so have the same first value in each sequence.
    """
    module, recorders = step.module, []
    gpus = list({tensor.device for tensor in values.values() if tensor.is_cuda})

    def draw_and_call(step: Step, values: Values) -> tuple[Any, dict[str, Tensor]]:
        recorders.append(Recorder())
        result, state = step.call(_copied(values), recorders[-1] if lift_noise else None)
        return _copied(result, step.constants), _copied(state)

    def call(step: Step, values: Values) -> tuple[Any, dict[str, Tensor]]:
        # Any noise that is not lifted is then the same in each call.
        with torch.random.fork_rng(devices=gpus):
            return draw_and_call(step, values)

    first = {path: _copied(_read_state(module, path)) for path in paths}
    constants = {name: x.clone() for name, x in step.constants.items() if is_dense(x)}
    own_runs = []
    for varied in hidden.variations(values) if paths else ():
        given: Values = {**varied, **{name: values[name] for name in positions}}
        with borrowed(module), torch.enable_grad():
            try:
                own_runs.append((given, _run(module, paths, call, step, given)[0]))
            except Exception:  # Only the example is known to be valid.
                continue
    recorders.clear()
    # This leaves flags and caches as they are in a module that is in use.
    with explained("forward failed on example_inputs"), torch.enable_grad(), _GradWatcher() as watcher:
        results, in_place = _run(module, paths, call, step, values)
    for name, before in constants.items():
        if not hidden.same(step.constants[name], before):
            raise ExportError(f"input `{name}`: the step writes into it, so it cannot be a constant")
    declared = [_declare(module, path, path in in_place) for path in paths]
    step = step.with_state(declared)
    state = {name: x for each in declared for name, x in _first_state(each, first[each.path]).items()}
    trial = Trial(step, results[0], state, recorders[0].draws, watcher.seen or _scripted_grad(module))

    with explained("forward failed when called again"), torch.set_grad_enabled(trial.differentiates):
        if check:
            advice = "Pass lift_noise=True, and the server supplies it from each sequence's seed"
            advice = "The server supplies noise only to the step, so draw it there" if is_start else advice
            with torch.random.fork_rng(devices=gpus):
                hidden.require_no_noise(
                    module, lambda: draw_and_call(step, {**values, **state}), None if lift_noise else advice
                )
        hidden.report_state(module, lambda given: call(step, {**given, **state}), values, paths, check)
        for given, own_results in [(values, results), *own_runs] if paths else ():
            current = state
            for expected in own_results:
                with borrowed(module):
                    result, following = call(step, {**given, **current})
                _require_same_step(result, expected, current, following)
                current = following
    return trial


def _copied(node: Any, constants: Values | None = None) -> Any:
    """A result may be state that the next call writes into. Constants keep their identity."""
    kept = {id(tensor) for tensor in (constants or {}).values()}
    return tree.map_tensors(lambda x: x if id(x) in kept else x.detach().clone(), node)


def _read_state(module: nn.Module, path: str) -> Any:
    """None for an attribute that the first call is yet to set."""
    try:
        owner, name = locate(module, path)
    except (AttributeError, LookupError, TypeError):
        raise ExportError(f"state: the module has no `{path}`; {_choices(module)}") from None
    try:
        value = child(owner, name)
    except (AttributeError, LookupError, TypeError):
        return None
    if isinstance(owner, torch.jit.ScriptModule) and not isinstance(value, Tensor | None):
        found = type(value).__name__
        raise ExportError(f"state `{path}`: expected a tensor in a scripted module, got {found}")
    return value


def _choices(module: nn.Module) -> str:
    paths = [
        path
        for path, value in attributes(module).items()
        if any(
            is_dense(x) and not isinstance(x, nn.Parameter) for _, x in contents(value, into_objects=False)
        )
    ]
    return f"its attributes with tensors are {listed(paths[:20])}"


def _run(
    module: nn.Module, paths: Sequence[str], call: Callable[..., Any], step: Step, values: Values
) -> tuple[list[Any], set[str]]:
    """Steps as the user's own loop would. Returns the results, and the state that is written in place."""
    results, in_place = [], set()
    with _writable(module, paths):
        for _ in range(_COMPARED_STEPS if paths else 1):
            held = [(path, x, x.clone()) for path in paths for x in tree.tensors(_read_state(module, path))]
            marks = [x._version for _, x, _ in held]
            results.append(call(step, values)[0])
            for (path, tensor, before), mark in zip(held, marks, strict=True):
                if tensor._version != mark:
                    in_place.add(path)
                elif not hidden.same(tensor, before):
                    raise ExportError(
                        f"state `{path}` is written through `.data`, which no export can follow; "
                        "assign to the attribute, or write into it under torch.no_grad()"
                    )
    return results, in_place


@contextmanager
def _writable(module: nn.Module, paths: Sequence[str]) -> Iterator[None]:
    """A large parameter would not be restored, and a tensor from inference mode cannot be written."""
    with ExitStack() as stack:
        for path in paths:
            value = _read_state(module, path)
            if any(isinstance(x, nn.Parameter) or x.is_inference() for x in tree.tensors(value)):
                stack.enter_context(replaced(*locate(module, path), _copied(value)))
        yield


def _declare(module: nn.Module, path: str, is_written_in_place: bool) -> StateAttribute:
    value = _read_state(module, path)
    layout = as_tensors(_copied(value))
    if not tree.tensors(layout):
        found = type(value).__name__
        raise ExportError(
            f"state `{path}`: expected tensors there after a call, got {found}; {_choices(module)}"
        )
    # `+=` on a number writes in place once that is a tensor.
    has_numbers = len(tree.tensors(value)) != len(tree.tensors(layout))
    return StateAttribute(path, layout, is_written_in_place or has_numbers)


def _first_state(attribute: StateAttribute, before: Any) -> dict[str, Tensor]:
    """State that the module makes in its first call is taken for zeros, and `try_example` tests that."""
    given, state = leaves(attribute.path, as_tensors(before)), {}
    for name, after in leaves(attribute.path, attribute.layout).items():
        value = given[name] if name in given and given[name].numel() else torch.zeros_like(after)
        try:
            state[name] = value.to(after).broadcast_to(after.shape).contiguous()
        except RuntimeError:
            raise _changed_shape(name, value, after) from None
    return state


def _changed_shape(name: str, before: Tensor, after: Tensor) -> ExportError:
    return ExportError(
        f"state `{name}` must keep its shape, but went from {list(before.shape)} to {list(after.shape)}. "
        "If an earlier run left it so, reset the module before the export"
    )


def _require_same_step(
    result: Any, expected: Any, state: Mapping[str, Tensor], next_state: Mapping[str, Tensor]
) -> None:
    if state.keys() != next_state.keys():
        raise ExportError(
            f"state must keep its tensors, but went from {listed(state)} to {listed(next_state)}"
        )
    for name, before in state.items():
        if before.shape != next_state[name].shape:
            raise _changed_shape(name, before, next_state[name])
    if not hidden.same(result, expected):
        raise ExportError(
            "state: fed back from its first value, it does not give the module's own results. State that is "
            "None or empty starts as zeros; if the module starts it otherwise, set it before the export. "
            "A flag that marks the first call is state too, and two states cannot share memory"
        )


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
