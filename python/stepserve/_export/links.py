"""Connects outputs to inputs: feeds, and first values from the start program."""

from collections import Counter
from collections.abc import Mapping

from .._options import ExportError
from . import tree
from .errors import listed
from .program import Program
from .specs import InputSpec, OutputSpec, Shape, dtype_name, is_free


def link(step: Program, feed: Mapping[str, str], start: Program | None) -> None:
    """Fills in `feed` and `init` of the step's inputs."""
    _require_unique_names(step, start)
    _link_feeds(step, feed)
    _link_start(step, start)


def _require_unique_names(step: Program, start: Program | None) -> None:
    names = [spec.name for spec in (*step.inputs, *(start.inputs if start else ()))]
    names += [spec.name for spec in step.outputs]
    if "steps_run" in names:
        raise ExportError("`steps_run` is an output that the server adds; choose another name")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ExportError(
            f"inputs, outputs and start inputs each need a name of their own, but share {listed(repeated)}"
        )


def _link_feeds(step: Program, feed: Mapping[str, str]) -> None:
    inputs = {spec.name: spec for spec in step.inputs}
    outputs = {spec.name: spec for spec in step.outputs}
    arguments, results = step.flat.step.arguments, step.flat.results
    for spec in step.inputs:
        if spec.feed is not None:
            _check_feed(spec, outputs[spec.feed])
    for target, source in feed.items():
        where = f"feed={{{target!r}: {source!r}}}"
        targets = tree.select(arguments.resolve(target), inputs, where, "input")
        namesakes = [(name, results.resolve(name)) for name in targets]
        if source == target and all(output in outputs for _, output in namesakes):
            pairs = namesakes
        else:
            pairs = _pairs(where, targets, tree.select(results.resolve(source), outputs, where, "output"))
        for name, output in pairs:
            _check_feed(inputs[name], outputs[output])
            inputs[name].feed = output
    for spec in step.inputs:
        if spec.window is not None and spec.feed is None:
            raise ExportError(f"input `{spec.name}`: a window needs a feed")


def _link_start(step: Program, start: Program | None) -> None:
    wanted: dict[str, dict[str, InputSpec]] = {}
    for spec in step.inputs:
        if isinstance(spec.init, str) and spec.init.startswith("start."):
            wanted.setdefault(spec.init, {})[spec.name] = spec
    if start is None:
        if wanted:
            raise ExportError(f"init {listed(wanted)} needs start=stepserve.Start(...)")
        return
    _check_start_options(start)
    outputs = {spec.name: spec for spec in start.outputs}
    if not wanted:
        choices = listed(f"start.{name}" for name in outputs)
        raise ExportError(f"no input uses the start program: give one an init out of {choices}")
    for init, inputs in wanted.items():
        where = f"init={init!r}"
        sources = tree.select(init.removeprefix("start."), outputs, where, "start output")
        for name, source in _pairs(where, list(inputs), sources * (len(inputs) if len(sources) == 1 else 1)):
            spec, output = inputs[name], outputs[source]
            if spec.dtype != output.dtype or not _fits(
                spec.shape, output.shape, spec.options.pad is not None
            ):
                raise ExportError(_mismatch(spec, output, "start output"))
            spec.init = f"start.{source}"


def _check_start_options(start: Program) -> None:
    for spec in start.inputs:
        if spec.init is not None or spec.window is not None or spec.options.fill or spec.options.per_step:
            raise ExportError(f"start input `{spec.name}`: init, window, fill and per_step are for the step")
        if spec.options.required:
            raise ExportError(f"start input `{spec.name}`: required is for the step")
    for output in start.outputs:
        if output.options.finite:
            raise ExportError(f"start output `{output.name}`: finite is for the step")
        if output.options.done or not output.options.send:
            raise ExportError(f"start output `{output.name}`: send and done are for the step")


def _pairs(where: str, targets: list[str], sources: list[str]) -> list[tuple[str, str]]:
    """Two containers pair up by key where their keys match, else by position."""
    if len(targets) != len(sources):
        raise ExportError(f"{where}: cannot pair the inputs {listed(targets)} with {listed(sources)}")
    by_key = dict(zip(_keys(sources), sources, strict=True))
    if set(_keys(targets)) == set(by_key):
        sources = [by_key[key] for key in _keys(targets)]
    return list(zip(targets, sources, strict=True))


def _keys(names: list[str]) -> list[tuple[str, ...]]:
    """Each name without the leading parts that all share."""
    paths = [tuple(name.split(".")) for name in names]
    while all(paths) and len({path[0] for path in paths}) == 1:
        paths = [path[1:] for path in paths]
    return paths


def _check_feed(spec: InputSpec, output: OutputSpec) -> None:
    what = f"input `{spec.name}`"
    if spec.options.fill or spec.options.per_step:
        raise ExportError(f"{what}: a fed-back input takes no fill or per_step")
    if spec.options.required:
        raise ExportError(f"{what}: every request sends a required input, so it cannot be fed back")
    if spec.window is not None and not 0 <= spec.window < len(spec.shape):
        raise ExportError(f"{what}: window={spec.window} is not an axis of shape {spec.shape}")
    windows = [axis for axis in range(len(spec.shape)) if _slides(spec.shape, output.shape, axis)]
    fits = _fits(spec.shape, output.shape) if spec.window is None else spec.window in windows
    if spec.dtype != output.dtype or not fits:
        hints = " or ".join(f"Input(window={axis})" for axis in windows)
        advice = f"; to append it to a window, use {hints}" if hints and not fits else ""
        raise ExportError(_mismatch(spec, output, "output") + advice)


def _fits(wanted: Shape, given: Shape, padded: bool = False) -> bool:
    return len(wanted) == len(given) and all(
        is_free(a) or a == b or (padded and (is_free(b) or int(b) < int(a)))
        for a, b in zip(wanted, given, strict=True)
    )


def _slides(window: Shape, given: Shape, axis: int) -> bool:
    rest = window[:axis] + window[axis + 1 :]
    if len(given) != len(window):
        return _fits(rest, given)
    short_enough = _fits([window[axis]], [given[axis]], padded=True)
    return short_enough and _fits(rest, given[:axis] + given[axis + 1 :])


def _mismatch(spec: InputSpec, output: OutputSpec, kind: str) -> str:
    return (
        f"input `{spec.name}` is {dtype_name(spec.dtype)} {spec.shape}, "
        f"but {kind} `{output.name}` is {dtype_name(output.dtype)} {output.shape}"
    )
