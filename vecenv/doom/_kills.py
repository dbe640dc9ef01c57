"""Counting the opponents that a player has fragged. The engine has only kills less suicides."""

from collections.abc import Sequence

import vizdoom

_DEATHS, _DAMAGE = vizdoom.GameVariable.DEATHCOUNT, vizdoom.GameVariable.DAMAGECOUNT


class Kills:
    """`number` is the player's position in each list of `frags`."""

    def __init__(self, game: vizdoom.DoomGame, number: int, frags: Sequence[int]) -> None:
        self.count = 0
        self._read, self._number, self._frags = game.get_game_variable, number, frags
        self._deaths, self._damage = self._read(_DEATHS), self._read(_DAMAGE)

    def follow(self, frags: Sequence[int]) -> None:
        deaths, damage = self._read(_DEATHS), self._read(_DAMAGE)
        gain = frags[self._number] - self._frags[self._number]
        if deaths > self._deaths and damage > self._damage and gain >= 0:
            # If nobody else scored, it died of its own rocket, and that hides one of its kills.
            scorers = {n for n, old in enumerate(self._frags) if frags[n] > old}
            gain += scorers <= {self._number}
        self.count += max(gain, 0)
        self._frags, self._deaths, self._damage = frags, deaths, damage
