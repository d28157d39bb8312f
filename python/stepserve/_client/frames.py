"""A long-format DataFrame into the groups of `map`, and their results into another."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .arrays import stacked
from .groups import COUNTERS, Columns, Group, Job
from .tensors import Result
from .times import Timeline


class Frame:
    """Groups keep the order in which they first appear."""

    def __init__(
        self,
        frame: pd.DataFrame,
        job: Job,
        by: Columns | None,
        time: Hashable | None,
        freq: Any,
        inputs: Columns | Mapping[str, Columns] | None,
    ) -> None:
        if by is None or by == []:
            raise TypeError(
                f"by: expected the column that tells the groups apart, among {list(frame.columns)}"
            )
        if freq is not None and time is None:
            raise TypeError("freq: needs `time`, the column whose spacing it is")
        self._job, self._time, by = job, time, _listed(by)
        places = by if time is None else [*by, time]
        if levels := [name for name in places if name not in frame.columns and name in frame.index.names]:
            frame = frame.reset_index(levels)
        _require(frame, "by", by)
        _require(frame, "time", places[len(by) :])
        codes = frame.groupby(by, sort=False, dropna=False, observed=True).ngroup().to_numpy()
        codes = pd.factorize(codes)[0]
        ranks = np.arange(len(frame)) if time is None else pd.factorize(frame[time], sort=True)[0]
        frame = frame.take(np.lexsort([ranks, codes]))
        lengths = np.bincount(codes)
        starts = np.cumsum(lengths) - lengths
        self._keys = frame[by].take(starts)
        labels = [
            "group " + ", ".join(f"{name}={value!r}" for name, value in zip(by, key, strict=True))
            for key in self._keys.itertuples(index=False, name=None)
        ]

        series, static, varying = {}, {}, {}
        for name, columns in _columns_by_input(frame, job, inputs, places).items():
            values, info = _values(frame, columns), job.all_inputs.get(name)
            if info is not None and values.ndim == 1 and info.shape[-1:] == (1,):
                values = values[:, None]
            if info is not None and values.ndim <= len(info.shape):
                series[name] = values
            elif np.array_equal(values, np.repeat(values[starts], lengths, 0), equal_nan=True):
                static[name] = values[starts]
            else:
                varying[name] = values
        steps = job.asked_steps()
        # Each row is then a step, and has its result at its own time. Otherwise results follow the last row.
        follows_rows = bool(varying.keys() & job.all_inputs) or (steps is None and not series and not varying)
        self._timeline = None
        if time is not None and labels:
            self._timeline = Timeline(frame[time], starts, lengths, labels, freq, continues=not follows_rows)
        if follows_rows and job.time_axis is not None:
            raise ValueError(
                "time_axis: each row of a group is one step here, so a step cannot cover several"
            )
        self.groups = [
            Group(
                label,
                {name: values[start : start + length] for name, values in series.items()}
                | {name: _as_steps(values[start : start + length], job) for name, values in varying.items()}
                | {name: values[index, ...] for name, values in static.items()},
                steps or (length if follows_rows else 1),
            )
            for index, (label, start, length) in enumerate(zip(labels, starts, lengths.tolist(), strict=True))
        ]

    def assemble(self, results: list[Result]) -> pd.DataFrame:
        """A row for each group, member and returned time, and a column for each element of an output."""
        job, time = self._job, "step" if self._time is None else self._time
        if not results:
            return self._keys.reindex(columns=[*self._keys.columns, time]).reset_index(drop=True)
        has_members = any(map(job.has_members, results[0]))
        members = job.members if has_members and job.members else 1
        offsets = [self._offsets(group, result) for group, result in zip(self.groups, results, strict=True)]
        lengths = np.array([len(each) for each in offsets])
        owners = np.repeat(np.arange(len(results)), lengths * members)
        ahead = np.concatenate([np.tile(each, members) for each in offsets] if has_members else offsets)

        columns = [(name, values.array.take(owners)) for name, values in self._keys.items()]
        if has_members:
            columns.append(
                ("member", np.repeat(np.tile(np.arange(members), len(results)), lengths.repeat(members)))
            )
        columns.append((time, ahead if self._timeline is None else self._timeline.at(owners, ahead)))
        for name in results[0]:
            columns += self._output_columns(name, results, lengths, members)
        names = pd.Index([name for name, _ in columns], tupleize_cols=False)
        if names.has_duplicates:
            raise ValueError(
                f"the result would have two columns named {names[names.duplicated()][0]!r}: rename yours"
            )
        return pd.DataFrame(dict(columns))

    def _offsets(self, group: Group, result: Result) -> NDArray[Any]:
        """Of each returned time, from the group's first step."""
        job = self._job
        if job.time_axis is None:
            return job.returned_steps(result, group.steps)
        lengths = {name: result[name].shape[int(job.has_members(name))] for name in result.keys() - COUNTERS}
        if len(set(lengths.values())) != 1:
            raise ValueError(f"outputs: expected ones of the same length along `time_axis`, got {lengths}")
        return np.arange(max(lengths.values()))

    def _output_columns(
        self, name: str, results: list[Result], lengths: NDArray[Any], members: int
    ) -> list[tuple[str, NDArray[Any]]]:
        parts: list[NDArray[Any]] = []
        for group, result, length in zip(self.groups, results, lengths, strict=True):
            array = result[name]
            if name in COUNTERS:
                array = array.repeat(length)
            elif self._job.has_members(name):
                array = array.reshape(members * length, *array.shape[2:])
            elif members > 1:
                array = np.concatenate([array] * members)
            if parts and array.shape[1:] != parts[0].shape[1:]:
                raise ValueError(
                    f"{group.label}: `{name}` has the shape {list(array.shape[1:])} and the first group's "
                    f"has {list(parts[0].shape[1:])}, so they cannot share columns: "
                    "give `time_axis`, or map a list"
                )
            parts.append(array)
        values = np.concatenate(parts)
        if values.dtype.name == "bfloat16":
            values = values.astype(np.float32)
        if values[0].size == 1:
            return [(name, values.ravel())]
        return [
            (f"{name}[{','.join(map(str, at))}]", values[(slice(None), *at)])
            for at in np.ndindex(values.shape[1:])
        ]


def _as_steps(values: NDArray[Any], job: Job) -> NDArray[Any]:
    """Unless the input is `per_step`, the server would take as many rows as members for one of each."""
    return np.broadcast_to(values, (len(values), *values.shape)) if len(values) == job.members else values


def _listed(columns: Columns) -> list[Hashable]:
    return columns if isinstance(columns, list) else [columns]


def _require(frame: pd.DataFrame, argument: str, columns: list[Hashable]) -> None:
    for column in columns:
        if (count := list(frame.columns).count(column)) != 1:
            raise ValueError(
                f"{argument}: expected one column named {column!r}, found {count} among {list(frame.columns)}"
            )


def _columns_by_input(
    frame: pd.DataFrame, job: Job, inputs: Columns | Mapping[str, Columns] | None, places: list[Hashable]
) -> Mapping[str, Columns]:
    advice = "say which columns they are, as in `inputs={input: column}`"
    if isinstance(inputs, Mapping):
        return inputs
    if inputs is not None:
        return {job.only_input(advice): inputs}
    others = [column for column in frame.columns if column not in places]
    if all(name in others for name in job.model.inputs):
        return {name: name for name in job.all_inputs if name in others}
    name = job.only_input(advice)
    if len(others) != 1:
        raise ValueError(f"inputs: say which of the columns {others} make the input `{name}`")
    return {name: others[0]}


def _values(frame: pd.DataFrame, columns: Columns) -> NDArray[Any]:
    """`[rows]` for a column, and `[rows, columns]` for a list of them."""
    _require(frame, "inputs", _listed(columns))
    if isinstance(columns, list):
        return stacked([_values(frame, column) for column in columns]).swapaxes(0, 1)
    column = frame[columns]
    dtype = getattr(column.dtype, "numpy_dtype", column.dtype)
    if dtype.kind not in "biuf":
        raise TypeError(f"inputs: expected numbers in the column {columns!r}, got {column.dtype}")
    if column.hasnans:
        return np.asarray(column.to_numpy(dtype if dtype.kind == "f" else np.float64, na_value=np.nan))
    return np.asarray(column.to_numpy(dtype if isinstance(dtype, np.dtype) else None))
