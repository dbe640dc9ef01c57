"""A `call` or `set_attr` on its way to the envs and back."""

import functools
import pickle
from collections.abc import Callable
from typing import Any

from vecenv._data.messages import Command, command, result_of
from vecenv._data.records import CallResult
from vecenv._engine.pool.requests import Request
from vecenv._engine.pool.send_plan import EnvSubset


class Call:
    """Applies a pickled function to each env. `on_success` gets each position that worked,
    unless it has only read an attribute.
    """

    def __init__(
        self,
        subsets: list[EnvSubset],
        functions: list[bytes],
        on_success: Callable[[int], None] | None,
        expendable: bool,
    ) -> None:
        self._subsets = subsets
        self.requests = [
            Request.to(
                subset.worker,
                command(Command.CALL, subset.env_ids, [functions[i] for i in subset.positions]),
                functools.partial(_report_successes, subset, on_success),
                expendable=expendable,
            )
            for subset in subsets
        ]

    def answered(self) -> bool:
        return all(request.replies for request in self.requests)

    def values(self) -> list[Any]:
        """In the caller's order. The first env's exception is raised instead, if there is any."""
        results: dict[int, CallResult] = {}
        for subset, request in zip(self._subsets, self.requests, strict=True):
            results.update(zip(subset.positions, request.result, strict=True))
        ordered = [results[position] for position in range(len(results))]
        for result in ordered:
            if result.error:
                raise result.error.unpack()
        return [pickle.loads(result.value) for result in ordered]


def _report_successes(
    subset: EnvSubset, on_success: Callable[[int], None] | None, replies: list[bytes]
) -> None:
    if on_success:
        for position, result in zip(subset.positions, result_of(replies[0]), strict=True):
            if not (result.error or result.only_read):
                on_success(position)
