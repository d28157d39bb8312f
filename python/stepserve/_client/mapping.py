"""`Client.map`: rolls out many series, in requests that keep the server's batches full."""

import operator
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from . import schema, tensors
from .arrays import as_array
from .casting import Caster
from .connection import Deadline, RequestError
from .groups import Group, Job, naming
from .tensors import Result

# While one batch runs, others wait, and the answers to another are on their way.
_BATCHES_IN_PROGRESS = 4
_LEAST_CONCURRENCY = 8
# Each is a call, and a server limits how many a connection has open.
_MOST_REQUESTS = 64
# Past this size, a request's fixed cost no longer shows.
_REQUEST_BYTES = 1 << 20

Pack = list[int]
"""The indexes of the groups that are the rows of one request."""


async def run(caster: Caster, job: Job, data: Any, deadline: Deadline, **columns: Any) -> Any:
    """`columns` are the arguments that apply only to a DataFrame."""
    offload = caster.connection.offload
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(data, pandas.DataFrame):
        from .frames import Frame

        frame = await offload(lambda: Frame(data, job, **columns))
        results = await _Rollouts(caster, job, frame.groups, deadline).run()
        return await offload(lambda: frame.assemble(results))
    if isinstance(data, str | bytes) or not isinstance(data, Iterable) or hasattr(data, "columns"):
        kind = f"{type(data).__module__}.{type(data).__name__}".removeprefix("builtins.")
        raise TypeError(f"data: expected a pandas DataFrame, or a list or dict of series, got {kind}")
    if given := [name for name, value in columns.items() if value is not None]:
        raise TypeError(f"{given[0]}: applies only to a DataFrame, got {type(data).__name__}")
    series = dict(data.items() if isinstance(data, Mapping) else enumerate(data))
    steps = job.asked_steps()
    groups = await offload(
        lambda: [_group(job, f"series {key!r}", item, steps) for key, item in series.items()]
    )
    results = await _Rollouts(caster, job, groups, deadline).run()
    return dict(zip(series, results, strict=True)) if isinstance(data, Mapping) else results


def _group(job: Job, label: str, item: Any, steps: int | None) -> Group:
    if not isinstance(item, Mapping):
        item = {job.only_input("make each series a dict of arrays by name"): item}
    with naming(label):
        inputs = {name: as_array(name, value) for name, value in item.items()}
    if steps is None and job.members is None:
        # An extra axis gives a `per_step` input a value for each step.
        known = job.model.inputs
        extra = (
            array for name, array in inputs.items() if name in known and array.ndim > len(known[name].shape)
        )
        steps = next(map(len, extra), None)
    return Group(label, inputs, 1 if steps is None else steps)


class _Rollouts:
    def __init__(self, caster: Caster, job: Job, groups: list[Group], deadline: Deadline) -> None:
        self._caster, self._job, self._groups, self._deadline = caster, job, groups, deadline
        self._max_batch = int(job.model.options["max_batch"])
        enough = max(_BATCHES_IN_PROGRESS * self._max_batch // (job.members or 1), _LEAST_CONCURRENCY)
        self._concurrency = job.concurrency or enough
        self._results: dict[int, Result] = {}

    async def run(self) -> list[Result]:
        from tqdm.auto import tqdm

        waiting, rows_sent = deque(self._packs()), 0
        sent: deque[tuple[Pack, Any]] = deque()
        shown = self._job.progress
        if shown is None:
            shown = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        try:
            with tqdm(
                total=len(self._groups), desc=self._job.model.name, unit=" series", disable=not shown
            ) as bar:
                while waiting or sent:
                    if (
                        waiting
                        and rows_sent + len(waiting[0]) <= self._concurrency
                        and len(sent) < _MOST_REQUESTS
                    ):
                        pack = waiting.popleft()
                        request = self._caster.guess(self._request(pack))
                        call = self._caster.connection.start(schema.INFER, request, self._deadline.left())
                        sent.append((pack, call))
                        rows_sent += len(pack)
                    else:
                        await self._finish(*sent[0])
                        pack, _ = sent.popleft()
                        rows_sent -= len(pack)
                        bar.update(len(pack))
        finally:
            for _, call in sent:
                call.cancel()
        return [self._results[index] for index in range(len(self._groups))]

    def _packs(self) -> list[Pack]:
        """Groups of one shape share a request. Similar shapes follow each other, to share a batch."""
        job = self._job
        # A row's seed depends on its place in the request, and a row that is done is padded with zeros.
        if job.seed is None and job.members is None and "steps_run" not in job.model.outputs:
            most_rows = max(min(self._max_batch, self._concurrency // 2), 1)
        else:
            most_rows = 1
        alike = defaultdict(list)
        for index, group in enumerate(self._groups):
            shapes = tuple((name, array.shape, array.dtype.str) for name, array in group.inputs.items())
            alike[shapes, group.steps].append(index)
        packs = []
        for _, indexes in sorted(alike.items()):
            row_bytes = sum(array.nbytes for array in self._groups[indexes[0]].inputs.values())
            # With no input, a request has one row.
            rows = max(min(most_rows, _REQUEST_BYTES // row_bytes), 1) if row_bytes else 1
            packs += [indexes[first : first + rows] for first in range(0, len(indexes), rows)]
        return packs

    def _request(self, pack: Pack) -> Any:
        job, first = self._job, self._groups[pack[0]]
        return tensors.request(
            job.model.name,
            job.version,
            {name: np.stack([self._groups[index].inputs[name] for index in pack]) for name in first.inputs},
            job.asked_outputs(),
            steps=first.steps,
            every=job.every,
            members=job.members,
            seed=None if job.seed is None else (operator.index(job.seed) + pack[0]) % 2**64,
            priority=job.priority or None,
        )

    async def _finish(self, pack: Pack, call: Any) -> None:
        try:
            return self._keep(pack, await self._caster.connection.finish(call))
        except RequestError as error:
            if len(pack) == 1 and error.code != "INVALID_ARGUMENT":
                raise error.about(self._groups[pack[0]].label) from None
        # One at a time shows whose fault it is. It also cures a request that was too large, or wrongly cast.
        for index in pack:
            with naming(self._groups[index].label):
                response = await self._caster.infer(self._request([index]), self._deadline.left())
            self._keep([index], response)

    def _keep(self, pack: Pack, response: Any) -> None:
        whole = self._job.joined(tensors.result(response), self._groups[pack[0]].steps)
        for row, index in enumerate(pack):
            result = Result({name: array[row, ...] for name, array in whole.items()})
            result.step, result.seed, result.version = whole.step, (whole.seed + row) % 2**64, whole.version
            self._results[index] = result
