"""The state that all envs of a process have in common: global generators, and variables."""

import contextlib
from collections.abc import Iterator

import numpy as np

from vecenv._core.records import EnvState
from vecenv._engine.worker.env import ManagedEnv
from vecenv._engine.worker.generators import GlobalGenerators, globals_kept
from vecenv._recovery.state.attributes import Layers
from vecenv._recovery.state.variables import SharedVariables, differing
from vecenv._recovery.worker.outside import Outside


class SharedState:
    """The global generators and the variables of modules and classes.

    In the caller's own process they are the caller's, and are only watched.
    """

    def __init__(
        self,
        envs: list[ManagedEnv],
        generators: GlobalGenerators,
        own_process: bool,
        keeps_episodes: bool,
        outside: Outside,
    ) -> None:
        self.outside, self.generators = outside, generators
        self.variables = SharedVariables([Layers(env.wrapped) for env in envs if keeps_episodes])
        self.own_process, self.env_count = own_process, len(envs)
        self.has_one_owner = own_process and len(envs) == 1

    def is_drawn_from(self) -> bool:
        """Whether the envs have been seen to draw from a generator that they share."""
        return self.generators.were_drawn_from() or bool(self.variables.drawn)

    def added_to(self, state: EnvState, variables: EnvState | None) -> EnvState:
        self.generators.in_use |= self.own_process and bool(self.variables.drawn)
        generators = self.generators.look()
        return state._replace(
            generators=generators, uses_globals=self.generators.in_use, variables=variables
        )

    def needs_a_reset_for(self, state: EnvState) -> bool:
        """A variable may say that something has been set up, which a new process must do itself."""
        is_new = self.own_process and not self.variables.has_seen_a_reset
        return is_new and bool(differing(state.variables, None))

    def adopt(self, state: EnvState | None, with_variables: bool = True) -> None:
        if state and with_variables:
            self.put_variables(state.variables)
        self.generators.adopt(state and state.generators, bool(state and state.uses_globals))

    def put_variables(self, taken: EnvState | None) -> None:
        if self.own_process:
            self.variables.put(taken)

    def reseed(self, seed: int) -> None:
        if self.generators.in_use:
            self.generators.seed([seed])
            self.variables.reseed(np.random.SeedSequence([seed, 1]))

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Whatever the envs do inside the block, all of it is as before afterwards."""
        variables = self.variables.take()
        with globals_kept():
            yield
        self.put_variables(variables)
