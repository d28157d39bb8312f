"""Names what `forward` returns."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from .._options import ExportError, Output
from . import tree
from .errors import listed


class Results:
    """The tensors of a result, by name.

    A part that is named like an input, as in a dict that goes in and comes out, gains the suffix `_next`.
    """

    def __init__(
        self,
        result: object,
        given: Sequence[str] | None,
        options: Mapping[str, Output | None],
        taken: Collection[str],
        constants: Collection[Tensor],
    ) -> None:
        leaves = _leaves(result)
        names = _names(result, given)
        self._renamed = {name.partition(".")[0] for name in names if name in taken}
        names = [self.resolve(name) for name in names]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise ExportError(f"several outputs are named {listed(repeated)}; rename them with output_names")
        dropped = {
            name
            for key, option in options.items()
            if option is None
            for name in tree.select(self.resolve(key), names, "outputs", "output")
        }
        # A container that goes in and comes out still holds its constants.
        dropped |= {
            name for name, leaf in zip(names, leaves, strict=True) if any(leaf is x for x in constants)
        }
        self._count = len(leaves)
        self._positions = {name: index for index, name in enumerate(names) if name not in dropped}
        self.names = list(self._positions)
        if not self.names:
            raise ExportError("forward returned no tensor")
        for name, index in self._positions.items():
            if not isinstance(leaves[index], Tensor):
                raise ExportError(
                    f"output `{name}`: expected a tensor, got {type(leaves[index]).__name__}; "
                    f'leave it out with outputs={{"{name}": None}}'
                )

    def resolve(self, name: str) -> str:
        """The manifest's name for what the caller may know by its name in the result."""
        root, dot, rest = name.partition(".")
        return f"{root}_next{dot}{rest}" if root in self._renamed else name

    def fits(self, result: object) -> bool:
        return len(_leaves(result)) == self._count

    def tensors(self, result: object) -> tuple[Tensor, ...]:
        leaves = _leaves(result)
        return tuple(leaves[index] for index in self._positions.values())


def _leaves(result: object) -> list[Any]:
    return [leaf for _, leaf in tree.walk(result, "") if leaf is not None]


def _names(result: object, given: Sequence[str] | None) -> list[str]:
    def within(part: object, name: str) -> list[str]:
        return [path for path, leaf in tree.walk(part, name) if leaf is not None]

    default = within(result, "" if tree.is_record(result) else "output")
    if given is None:
        return default
    given = [given] if isinstance(given, str) else list(given)
    if len(given) == len(default):
        return given
    parts = [part for part in (tree.children(result) or {}).values() if part is not None]
    if len(given) == len(parts):
        return [path for part, name in zip(parts, given, strict=True) for path in within(part, name)]
    raise ExportError(f"output_names: expected a name for each of {listed(default)}, got {listed(given)}")
