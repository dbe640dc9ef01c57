"""RestorePoints: the starts of episodes from which a replay can begin."""

from time import perf_counter

from vecenv._data.records import EnvState, RestorePoint
from vecenv._engine.worker.env import ManagedEnv
from vecenv._engine.worker.generators import GlobalGenerators

_WORK_PER_POINT = 300
"""How many times as long as their anchors take the envs run between them."""
_MOST_STEPS_BETWEEN = 10_000


class RestorePoints:
    """Taking an env's state costs as much as whole episodes of a cheap env, so not every episode
    begins with an anchor. A replay plays through those that do not.
    """

    def __init__(self, generators: GlobalGenerators, num_envs: int) -> None:
        self._generators = generators
        self._spacing = _WORK_PER_POINT * num_envs

    def before_reset(self, env: ManagedEnv, seed: int | None, filler: bool) -> RestorePoint | None:
        """`filler`: whether the reset takes the place of a step."""
        began = perf_counter()
        env.steps_before += env.length + filler
        # With global generators, an episode depends on what the other envs drew before it.
        if not (
            began >= env.restore_point_due_at
            or env.steps_before > _MOST_STEPS_BETWEEN
            or self._generators.drawn
            or env.restore_point_every_episode
        ):
            return None
        anchor = RestorePoint(
            seed, env.generator_state() if seed is None else None, self.carried(env)
        )
        now = perf_counter()
        env.steps_before = 0
        # Only the second anchor has what a first reset sets up, such as an unseeded generator.
        if anchor.carried and anchor.carried.started:
            env.restore_point_due_at = now + (now - began) * self._spacing
        return anchor

    def carried(self, env: ManagedEnv, with_digests: bool = False) -> EnvState:
        assert env.state
        generators = self._generators.look()
        carried = env.state.take(with_digests)
        return carried._replace(generators=generators, drawn=self._generators.drawn)
