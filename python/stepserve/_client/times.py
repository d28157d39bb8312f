"""The time column of a DataFrame that is mapped: its checks, and the times of the results."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray


class Timeline:
    """`column` holds each group's times in order, from its place in `starts`."""

    def __init__(
        self,
        column: pd.Series,
        starts: NDArray[Any],
        lengths: NDArray[Any],
        labels: list[str],
        freq: Any,
        *,
        continues: bool,
    ) -> None:
        times = pd.Index(column)
        if times.inferred_type in ("date", "datetime"):
            times = pd.to_datetime(times)
        elif times.dtype.kind in "iu" and not times.hasnans:
            # A narrower type could wrap around.
            times = times.astype(np.int64)
        self._times = times
        self._starts, self._lengths, self._labels = starts, lengths, labels
        if not isinstance(times, pd.DatetimeIndex | pd.PeriodIndex) and times.dtype.kind not in "iufm":
            raise TypeError(
                f"time: expected dates, periods or numbers in {column.name!r}, got {column.dtype}; "
                "`pandas.to_datetime` converts text"
            )
        if times.hasnans:
            raise ValueError(f"{self._label(int(times.isna().argmax()))}: a row has no {column.name!r}")
        # The rows that another of their group follows.
        rows = np.delete(np.arange(len(times)), starts + lengths - 1)
        if (repeated := rows[times[rows] == times[rows + 1]]).size:
            raise ValueError(
                f"{self._label(repeated[0])}: two rows have the time {times[repeated[0]]}; "
                "if they are of different series, add a column to `by`"
            )
        self._spacing = None
        if continues:
            self._spacing = self._infer_spacing(rows) if freq is None else self._given_spacing(freq)

    def at(self, groups: NDArray[Any], offsets: NDArray[Any]) -> Any:
        """The time of each result, from its group's index and its offset from that group's first step."""
        if self._spacing is None:
            rows = self._starts[groups] + offsets
            if (offsets >= self._lengths[groups]).any():
                raise ValueError("steps: a group has fewer rows than that, so its last results have no time")
            return self._times.take(rows).array
        # Groups mostly end together.
        ends, lasts = pd.factorize(self._times.take(self._starts + self._lengths - 1))
        places, distinct = pd.factorize(offsets)
        first, *others = [lasts + self._spacing * (offset + 1) for offset in distinct.tolist()]
        return first.append(others).take(places * len(lasts) + ends[groups]).array

    def _given_spacing(self, freq: Any) -> Any:
        first = self._times[0]
        try:
            if isinstance(self._times, pd.PeriodIndex):
                spacing = pd.PeriodDtype(freq).freq if isinstance(freq, str) else freq
            else:
                spacing = freq if self._times.dtype.kind in "iuf" else pd.tseries.frequencies.to_offset(freq)
            if first + spacing > first:
                return spacing
            cause = "it does not go forward"
        except (TypeError, ValueError) as error:
            cause = str(error)
        raise ValueError(f"freq: {freq!r} is no spacing for times such as {first}: {cause}")

    def _infer_spacing(self, rows: NDArray[Any]) -> Any:
        """A gap would shift a series against its model's steps, so it is refused."""
        before, after = self._times[rows], self._times[rows + 1]
        spacing = self._likely_spacing(before, after)
        if before.dtype.kind == "f":
            is_gap = np.abs(after - before - spacing) > 1e-3 * spacing
        else:
            is_gap = before + spacing != after
        if (gaps := np.flatnonzero(is_gap)).size:
            last, found = before[gaps[0]], after[gaps[0]]
            raise ValueError(
                f"{self._label(rows[gaps[0]])}: expected {last + spacing} after {last}, got {found}; "
                "add the missing rows with NaN, or give `freq` to take the rows as they are"
            )
        return spacing

    def _likely_spacing(self, before: pd.Index, after: pd.Index) -> Any:
        if isinstance(before, pd.PeriodIndex):
            return 1
        if isinstance(before, pd.DatetimeIndex):
            is_clear = self._lengths.max() >= 3
            # pandas infers months only from their starts and ends.
            if is_clear and (before.day == after.day).all() and not after.is_month_end.all():
                months = int((12 * (after.year - before.year) + after.month - before.month).min())
                if months > 0:
                    return pd.DateOffset(months=months)
            # A long group tells business days from days, and month ends from 31 days.
            for group in np.argsort(-self._lengths, kind="stable")[:10]:
                times = self._times[self._starts[group] :][: self._lengths[group]]
                if len(times) >= 3 and (freq := pd.DatetimeIndex(times, freq="infer").freq):
                    return freq
        else:
            is_clear = len(before) > 0
        if not is_clear:
            raise ValueError("freq: the groups are too short to show the spacing of `time`, so give it")
        return (after - before).min()

    def _label(self, row: int) -> str:
        return self._labels[int(np.searchsorted(self._starts, row, "right")) - 1]
