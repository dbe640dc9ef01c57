"""Calling into envs, and asking workers for their figures."""

import pickle
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import cloudpickle

from vecenv._engine.pool import turns
from vecenv._engine.pool.core import Core
from vecenv._engine.pool.profile import Profile, summarise
from vecenv._engine.pool.turns import BROKEN, CALL, CALL_BROKEN, IDLE
from vecenv._engine.protocol.messages import Command, command, result_of


class Calling(Core):
    def call_async(self, env_ids: Sequence[int], function: Callable[[Any], Any] | None) -> None:
        """Apply `function` to each env in its worker, or render it if there is none."""
        if function is None:
            self._ask(env_ids, lambda ids, _: command(Command.RENDER, ids))
        else:
            self._ask(env_ids, lambda ids, _: command(Command.CALL, ids, function))

    def call_wait(self, timeout: float | None = None) -> list[Any]:
        values = []
        for worked, answer in self._await_answers(timeout):
            if not worked:
                raise answer.unpack()
            values.append(pickle.loads(answer))
        return values

    def call(self, env_ids: Sequence[int], function: Callable[[Any], Any] | None) -> list[Any]:
        self.call_async(env_ids, function)
        return self.call_wait()

    def set_attr(self, env_ids: Sequence[int], name: str, values: Any, outermost: bool) -> None:
        pickled = [cloudpickle.dumps((name, value, outermost)) for value in values]

        def note(position: int) -> None:
            self._journal.note_attribute(env_ids[position], pickle.loads(pickled[position]))

        def message(ids: list[int], positions: list[int]) -> bytes:
            return command(Command.SET_ATTR, ids, [pickled[position] for position in positions])

        self._ask(env_ids, message, note)
        self.call_wait()

    def _ask(
        self,
        env_ids: Sequence[int],
        make_message: Callable[[list[int], list[int]], bytes],
        on_success: Callable[[int], None] | None = None,
    ) -> None:
        self._settle("call")
        answers: dict[int, tuple[bool, Any]] = {}

        def keep(reply: bytes, positions: list[int]) -> None:
            for position, answer in zip(positions, result_of(reply), strict=True):
                answers[position] = answer
                if on_success and answer[0]:
                    on_success(position)

        requests = [
            (worker, (make_message([env_ids[i] for i in positions], positions), keep, positions))
            for worker, positions in enumerate(self._by_worker(range(len(env_ids)), env_ids))
            if positions
        ]
        self._answers, self._answers_due = answers, len(env_ids)
        # An interrupted `set_attr` leaves the journal in doubt, and a plain call does not.
        self._turn = self._if_interrupted = BROKEN if on_success else CALL_BROKEN
        for worker, request in requests:
            self._dispatcher.submit(worker, request)
        self.crew.push(together=True)
        self._turn = CALL

    def _await_answers(self, timeout: float | None) -> list[tuple[bool, Any]]:
        if self._turn is not CALL:
            turns.refuse_wait(CALL, self._turn)
        self._turn = self._if_interrupted
        if not self._dispatcher.gather(timeout, lambda: len(self._answers) == self._answers_due):
            self._turn = CALL
            turns.timed_out("call_wait", timeout)
        answers, self._answers, self._turn = self._answers, {}, IDLE
        return [answers[position] for position in range(self._answers_due)]

    def profile(self) -> Profile:
        self._settle("profile")
        now, figures = perf_counter(), {}

        def keep(reply: bytes, worker: int) -> None:
            figures[worker] = result_of(reply)

        self._broadcast([command(Command.PROFILE)] * len(self.crew.shares), keep)
        workers = [(share, figures[worker]) for worker, share in enumerate(self.crew.shares)]
        seconds = now - (self._profile_from or now)
        profile = summarise(seconds, self._seconds_in_calls, self._seconds_waiting, workers)
        self._profile_from = perf_counter()
        self._seconds_in_calls = self._seconds_waiting = 0.0
        return profile
