"""Traces a program into TorchScript, and loads it back."""

import linecache
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd import Function
from torch.autograd.function import FunctionCtx
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from .._options import ExportError
from .errors import TORCH_FOLDER, calling_line, current_place, explained
from .lowering import batched
from .program import Program, Runner
from .samples import program_inputs, sample

_Place = tuple[str, int]

_VALUE_READS = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy"}


def save(program: Program, device: torch.device, path: Path) -> set[str]:
    if program.uses_vmap:
        graph = batched(program, device)
        with explained("torch.jit.script failed"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _scripted(graph).save(str(path))
    else:
        _trace(program, device, path)
    return set()  # The server finds for itself which inputs TorchScript may write into.


def _scripted(module: GraphModule) -> Any:
    """A trace of the graph would fix the sizes that it computes. TorchScript picks overloads itself."""
    aten = torch.ops.aten
    plain = {aten.sym_size: aten.size, aten.sym_numel: aten.numel, aten.sym_stride: aten.stride}
    for node in module.graph.nodes:
        if isinstance(node.target, OpOverload):
            node.target = plain.get(node.target.overloadpacket, node.target.overloadpacket)
        node.kwargs = {key: str(x) if isinstance(x, torch.device) else x for key, x in node.kwargs.items()}
    module.recompile()
    return torch.jit.script(module)


def _trace(program: Program, device: torch.device, path: Path) -> None:
    # Quick to run, but more than one row: code often takes a short cut there.
    batch = sample(program.inputs, next((rows for rows in program.batch_sizes if rows > 1), 1))
    flat = program.flat
    with warnings.catch_warnings(record=True) as caught, torch.set_grad_enabled(program.differentiates):
        warnings.simplefilter("always")
        with (
            explained("forward failed"),
            _ValueReads(inputs := program_inputs(program.inputs, batch, device)) as reads,
        ):
            flat(*inputs)
        if flat.row_axes is not None and reads.of_inputs and not program.differentiates:
            raise ExportError(
                "without torch.vmap, a trace would always do what it did for the example where Python reads "
                f"a tensor's value:{reads.of_inputs}\n"
                "Use tensor operations such as torch.where, or export a module from torch.jit.script"
            )
        if program.differentiates:
            advice = 'A trace cannot record autograd.grad. Make the module scriptable, or pass format="aoti".'
            with explained("torch.jit.script failed", advice):
                flat = flat.around(torch.jit.script(flat.step.module), device)
        with (
            explained("torch.jit.trace failed"),
            _functions_inlined(),
            flat.step.state.traceable_within(flat),
        ):
            traced = torch.jit.trace(flat, program_inputs(program.inputs, batch, device), check_trace=False)
            graph = traced.inlined_graph  # Its nodes are valid only while it is held.
            if names := [call.pyname() for call in graph.findAllNodes("prim::PythonOp")]:
                raise ExportError(
                    f"a trace cannot save the Python code of `{names[0]}`. If that is an autograd.Function, "
                    f'call it as {names[0]}.apply(...), not through an alias; or pass format="aoti"'
                )
            traced.save(str(path))

    # The tracer also warns wherever Python reads a size. The check varies sizes, but cannot try every value.
    warned = {(warning.filename, warning.lineno) for warning in caught}
    for file, line in sorted({place for caller, place in reads.places if caller in warned}):
        message = (
            "this reads a tensor's value in Python, so the saved program always does what it did for the "
            "example. Use tensor operations such as torch.where, or export a module from torch.jit.script"
        )
        warnings.warn_explicit(message, UserWarning, file, line)


def load(path: Path) -> Runner:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*deprecated")
        module = torch.jit.load(str(path))

    def run(*tensors: Tensor) -> Any:
        # Optimising for each new shape would take longer than the few runs of a check.
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            return module(*tensors)

    return run


@contextmanager
def _functions_inlined() -> Iterator[None]:
    """Traces the forward code of each custom Function. The tracer would record a call into Python."""
    original = vars(Function)["apply"]

    def apply(cls: type[Function], *args: Any, **kwargs: Any) -> Any:
        if not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return original.__get__(None, cls)(*args, **kwargs)  # Another thread's call.
        if cls.setup_context is not Function.setup_context:
            return cls.forward(*args, **kwargs)
        context = FunctionCtx()
        vars(context)["needs_input_grad"] = (False,) * len(args)
        return cls.forward(context, *args, **kwargs)

    with patch.object(Function, "apply", classmethod(apply)):
        yield


class _ValueReads(TorchFunctionMode):
    """Notes each file and line that turns a tensor into a Python value."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._derived = WeakIdKeyDictionary(dict.fromkeys(inputs))
        self.of_inputs = ""
        """The first line that reads a value which depends on the inputs, other than to test them."""
        self.places: set[tuple[_Place, _Place]] = set()
        """The caller, and the module's own line. They differ if the call came through another mode."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", None) in _VALUE_READS:
            caller = sys._getframe(1)
            file, line = calling_line(caller)
            self.places.add(((caller.f_code.co_filename, caller.f_lineno), (file, line)))
            is_test = linecache.getline(file, line).lstrip().startswith("assert ")
            if args[0] in self._derived and not is_test and not file.startswith(TORCH_FOLDER):
                self.of_inputs = self.of_inputs or current_place()
        result = func(*args, **(kwargs or {}))
        if any(isinstance(x, Tensor) and x in self._derived for x in tree_leaves((args, kwargs))):
            written = args[:1] if func is Tensor.__setitem__ else ()
            self._derived.update({x: None for x in tree_leaves((result, written)) if isinstance(x, Tensor)})
        return result
