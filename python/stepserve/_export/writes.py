"""Finds the inputs that a package never writes into, which the server can pass without copying them.

Two things may write: the program, and Inductor when it picks an operator that works in place. Both are judged
from their graphs, since a run shows only what happens on its own values. Any doubt counts as a write.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node


def unwritten_by_program(exported: ExportedProgram) -> set[int]:
    """The positions of the inputs that no operator writes into, directly or through a view."""
    try:
        # This turns each write into a new value, and lists the inputs that it must be copied back to.
        functional = exported.run_decompositions({})
    except Exception:
        return set()
    if any(map(_may_write_undeclared, _calls(functional))):
        return set()
    signature = functional.graph_signature
    written = set(signature.user_inputs_to_mutate.values())
    return {position for position, name in enumerate(signature.user_inputs) if name not in written}


@contextmanager
def unwritten_by_inductor(inputs: int) -> Iterator[set[int]]:
    """Yields a set, which ends up with the positions of the inputs that the block's package leaves alone.

    Inductor takes no input's memory for scratch or outputs, even if the caller gives the input away. But some
    of its fusions work in place, such as a frozen convolution's with a sum, and only its graph shows those.
    """
    from torch._inductor.graph import GraphLowering

    unwritten: set[int] = set()
    graphs: list[GraphLowering] = []
    generate = GraphLowering.codegen_with_cpp_wrapper

    def noting(graph: GraphLowering) -> Any:
        graphs.append(graph)
        return generate(graph)

    with patch.object(GraphLowering, "codegen_with_cpp_wrapper", noting):
        yield unwritten
    if len(graphs) == 1 and len(names := graphs[0].graph_input_names) == inputs:
        written = {*graphs[0].mutated_inputs, *graphs[0].mutated_buffers}
        unwritten.update(position for position, name in enumerate(names) if name not in written)


def _calls(exported: ExportedProgram) -> Iterator[Node]:
    """Those in branches and loop bodies too."""
    for part in exported.graph_module.modules():
        if isinstance(part, GraphModule):
            yield from (node for node in part.graph.nodes if node.op == "call_function")


def _may_write_undeclared(call: Node) -> bool:
    # An operator may also be an argument, of a wrapper.
    operators = [part for part in (call.target, *call.args) if isinstance(part, OpOverload)]
    # A custom operator's schema is often inferred, and then says nothing of what it writes.
    if any(operator.namespace not in ("aten", "prims") for operator in operators):
        return True
    if not isinstance(call.target, OpOverload):
        return False
    # Some of PyTorch's own update running statistics without declaring it.
    schema = call.target._schema
    given = dict(zip((argument.name for argument in schema.arguments), call.args, strict=False)) | call.kwargs
    return (
        given.get("running_mean") is not None
        and bool(given.get("training", given.get("use_input_stats", True)))
        and not schema.name.endswith(("_functional", "_no_training", "_no_update"))
    )
