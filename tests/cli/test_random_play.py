import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from vecenv._cli.watch import RandomPlay

ACTIONS = {
    "discrete": spaces.Discrete(5, start=2),
    "flat": spaces.MultiDiscrete([3, 4]),
    "nested": spaces.MultiDiscrete([3, 4]),
    "dict": spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(0, 1), c=spaces.Discrete(4)),
}


class Strict(gymnasium.Env):
    """Each part of an action has two legal choices, which change at every step."""

    def __init__(self, source, form):
        self.source, self.form, self.action_space = source, form, ACTIONS[form]
        self.sizes, self.played = [5] if form == "discrete" else [3, 4], set()
        parts = [spaces.MultiBinary(size) for size in self.sizes]
        mask_space = {
            "nested": spaces.Tuple(parts),
            "dict": spaces.Dict(dict(zip("ac", parts, strict=False))),
        }.get(form, spaces.MultiBinary(sum(self.sizes)))
        masks = {"action_mask": mask_space} if source == "observation" else {}
        self.observation_space = spaces.Dict({"steps": spaces.Discrete(4)} | masks)
        if source == "method":
            self.action_masks = self.mask

    def mask(self):
        assert self.steps < 3 or self.source != "method", "The game is over."
        forms = {"nested": tuple(self.legal), "dict": dict(zip("ac", self.legal, strict=False))}
        return forms.get(self.form, np.concatenate(self.legal))

    def observe(self):
        self.legal = [(self.np_random.permutation(n) < 2).astype(np.int8) for n in self.sizes]
        mask = {} if self.source == "method" else {"action_mask": self.mask()}
        observation = {"steps": self.steps}
        return (observation | mask, {}) if self.source == "observation" else (observation, mask)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe()

    def step(self, action):
        action = [action["a"], action["c"]] if self.form == "dict" else action
        choices = np.atleast_1d(action) - getattr(self.action_space, "start", 0)
        assert all(legal[choice] for legal, choice in zip(self.legal, choices, strict=True))
        self.played.add(int(choices[-1]))
        self.steps += 1
        observation, info = self.observe()
        return observation, 0.0, self.steps == 3, False, info


@pytest.mark.parametrize("form", ACTIONS)
@pytest.mark.parametrize("source", ["observation", "info", "method"])
def test_only_legal_moves_are_played(source, form):
    with vecenv.make(functools.partial(Strict, source, form), 2, num_workers=0) as envs:
        play = RandomPlay(envs, 0)
        for _ in range(50):
            play.step()
        assert envs.get_attr("played")[1] == set(range(5 if form == "discrete" else 4))
