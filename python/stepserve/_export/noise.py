"""Rewrites each random draw as arithmetic on standard normal or uniform noise, which the caller supplies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._options import ExportError
from .errors import current_place

Kind = Literal["normal", "uniform"]
Source = Callable[[Kind, Sequence[int], torch.dtype], Tensor]
"""Gives noise of a kind, shape and dtype, on any device."""

_CHANGED = (
    "lift_noise: the step's random draws change from one call to another, and a fill has one kind and shape"
)


@dataclass(frozen=True)
class Draw:
    kind: Kind
    value: Tensor


class Recorder:
    """A source that draws, and keeps what it gave."""

    def __init__(self) -> None:
        self.draws: list[Draw] = []
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, kind: Kind, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        draw = torch.randn if kind == "normal" else torch.rand
        self.draws.append(Draw(kind, draw(tuple(shape), dtype=dtype, generator=self._generator)))
        return self.draws[-1].value.clone()


class Player:
    """A source that gives these draws in order."""

    def __init__(self, draws: Sequence[Draw]) -> None:
        self._draws = iter(draws)

    def __call__(self, kind: Kind, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        draw = next(self._draws, None)
        if draw is None or draw.kind != kind:
            raise ExportError(_CHANGED + current_place())
        is_plain = all(isinstance(size, int) for size in shape)
        if is_plain and draw.value.numel() != torch.Size(shape).numel():
            raise ExportError(_CHANGED + current_place())
        return draw.value.reshape(shape).to(dtype)


class Lifted(TorchFunctionMode):
    """Under this mode, the random functions in `_RULES` take their noise from `source`."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self._source = source

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        options = dict(kwargs or {})
        if func in _RULES and options.get("out") is None:
            lifted = _RULES[func](self._source, *args, **options)
            if lifted is not None:
                return lifted
        return func(*args, **options)


class DrawWatcher(TorchFunctionMode):
    """Notes the first call that moves a random generator on."""

    def __init__(self) -> None:
        super().__init__()
        self.found: str | None = None
        self.is_liftable = False

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        before = generator_state(options.get("generator"))
        result = func(*args, **options)
        if self.found is None and generator_state(options.get("generator")) != before:
            self.found = f"`{getattr(func, '__name__', func)}`{current_place()}"
            self.is_liftable = func in _RULES
        return result


def generator_state(generator: torch.Generator | None = None) -> list[bytes]:
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    generators = [generator] if generator else [torch.default_generator, *on_gpus]
    return [each.get_state().numpy().tobytes() for each in generators]


# Each rule has the arguments of PyTorch's function. None means that it cannot replace this call.
def _sized(kind: Kind, source: Source, *sizes: Any, size: Any = None, **options: Any) -> Tensor:
    if size is None:
        size = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes
    noise = source(kind, size, options.get("dtype") or torch.get_default_dtype())
    return noise if options.get("device") is None else noise.to(options["device"])


def _like(kind: Kind, source: Source, input: Tensor, dtype: Any = None, **options: Any) -> Tensor:
    return source(kind, input.shape, dtype or input.dtype).to(options.get("device") or input.device)


def _uniform_for(source: Source, shape: Sequence[int], input: Tensor) -> Tensor:
    """In float32 at least: half precision has too few values to compare with a probability."""
    return source("uniform", shape, torch.promote_types(input.dtype, torch.float32)).to(input.device)


def _normal(source: Source, mean: Any = 0.0, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    noise = _like("normal", source, mean + std) if size is None else _sized("normal", source, size, **options)
    return mean + std * noise  # type: ignore[no-any-return]


def _normal_(source: Source, input: Tensor, mean: float = 0, std: float = 1, **_: Any) -> Tensor:
    return input.copy_(mean + std * _like("normal", source, input))


def _uniform_(source: Source, input: Tensor, low: float = 0, to: float = 1, **options: Any) -> Tensor:
    low = options.get("from", low)
    return input.copy_(low + (to - low) * _like("uniform", source, input))


def _exponential_(source: Source, input: Tensor, lambd: float = 1, **_: Any) -> Tensor:
    noise = _uniform_for(source, input.shape, input)
    # PyTorch's is never 0, and callers divide by it.
    return input.copy_(-torch.log1p(-noise.clamp(min=torch.finfo(noise.dtype).eps / 4)) / lambd)


def _bernoulli(source: Source, input: Tensor, p: Any = None, **_: Any) -> Tensor:
    return (_uniform_for(source, input.shape, input) < (input if p is None else p)).to(input.dtype)


def _bernoulli_(source: Source, input: Tensor, p: Any = 0.5, **_: Any) -> Tensor:
    return input.copy_(_bernoulli(source, input, p))


def _multinomial(
    source: Source, input: Tensor, num_samples: int, replacement: bool = False, **_: Any
) -> Tensor | None:
    if num_samples != 1 and not replacement:
        return None
    noise = _uniform_for(source, (*input.shape[:-1], num_samples), input)
    sums = input.to(noise.dtype).cumsum(-1)
    return (sums[..., None, :-1] <= (noise * sums[..., -1:])[..., None]).sum(-1)


def _dropout(
    channel_axes: int,
    source: Source,
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    train: bool = True,
) -> Tensor | None:
    """One draw covers the last `channel_axes` axes."""
    if not (training and train and 0 < p < 1):
        return None
    # `dropout2d` takes three axes as a batch of channels of one axis.
    channel_axes = 1 if (channel_axes, input.ndim) == (2, 3) else channel_axes
    shape = (*input.shape[: input.ndim - channel_axes], *[1] * channel_axes)
    scale = (_uniform_for(source, shape, input) >= p).to(input.dtype) / (1 - p)
    return input.mul_(scale) if inplace else input * scale


_RULES: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
    torch.randn: partial(_sized, "normal"),
    torch.rand: partial(_sized, "uniform"),
    torch.randn_like: partial(_like, "normal"),
    torch.rand_like: partial(_like, "uniform"),
    torch.normal: _normal,
    Tensor.normal_: _normal_,
    Tensor.uniform_: _uniform_,
    Tensor.exponential_: _exponential_,
    torch.bernoulli: _bernoulli,
    Tensor.bernoulli: _bernoulli,
    Tensor.bernoulli_: _bernoulli_,
    torch.multinomial: _multinomial,
    Tensor.multinomial: _multinomial,
    torch.dropout: partial(_dropout, 0),
    functional.dropout: partial(_dropout, 0),
    functional.dropout1d: partial(_dropout, 1),
    functional.dropout2d: partial(_dropout, 2),
    functional.dropout3d: partial(_dropout, 3),
}
