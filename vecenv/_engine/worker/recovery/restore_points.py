"""Restore points: the starts of episodes from which a replay can begin."""

from time import perf_counter

from vecenv._data.records import EnvState, RestorePoint
from vecenv._engine.worker.env import ManagedEnv
from vecenv._engine.worker.recovery.shared import SharedState
from vecenv._engine.worker.recovery.state.tracker import StateTracker

_WORK_PER_POINT = 300
"""How many times as long as their restore points take the envs run between them."""
_MOST_STEPS_BETWEEN = 10_000


class RestorePoints:
    """Taking an env's state costs as much as whole episodes of a cheap env, so not every episode
    begins with a restore point. A replay plays through those that do not.
    """

    def __init__(
        self,
        trackers: dict[int, StateTracker],
        shared: SharedState,
        has_fillers: bool,
    ) -> None:
        self._trackers, self._shared, self._has_fillers = trackers, shared, has_fillers
        self._spacing = _WORK_PER_POINT * shared.env_count

    def before_reset(self, env: ManagedEnv, seed: int | None) -> RestorePoint | None:
        began = perf_counter()
        env.steps_before += env.length + self._has_fillers
        # With global generators, an episode depends on what the other envs drew before it.
        if not (
            began >= env.restore_point_due_at
            or env.steps_before > _MOST_STEPS_BETWEEN
            or self._shared.generators.in_use
            or env.restore_point_every_episode
        ):
            return None
        generator = env.generator_state() if seed is None else None
        state = self.state_of(env)
        env.steps_before = 0
        # Only the second one has what a first reset sets up, such as an unseeded generator.
        if state.first_reset:
            now, looks = perf_counter(), 1 + _needs_a_second_look(state)
            env.restore_point_due_at = now + (now - began) * looks * self._spacing
        return RestorePoint(seed, generator, state, stream=env.stream)

    def after_reset(self, env: ManagedEnv, seed: int | None, point: RestorePoint) -> RestorePoint:
        tracker = self._trackers[env.env_id]
        if not tracker.first_reset:
            tracker.note_first_reset(seed)
            self._shared.variables.note_reset()
        if point.state and _needs_a_second_look(point.state):
            return point._replace(after_reset=tracker.take()._replace(digests={}))
        return point

    def state_of(self, env: ManagedEnv, thorough: bool = False) -> EnvState:
        state = self._trackers[env.env_id].take(thorough)
        return self._shared.added_to(state, self._shared.variables.take(thorough))


def _needs_a_second_look(state: EnvState) -> bool:
    """Whether there may be something that a replay cannot be given, and that a reset makes anew."""
    return bool(state.unstored or state.set_orders or not state.first_reset)
