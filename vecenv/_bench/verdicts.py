"""Which setting wins a race of `tune`, and why one that shows more steps a second may lose."""

from collections.abc import Sequence
from typing import NamedTuple

from vecenv._bench.race import Standings

# A challenger costs memory or simplicity, so it has to win by more than the noise.
_MARGIN = 1.05


class Trial(NamedTuple):
    """One setting that was timed. A `recv_size` of `num_envs` stands for plain `step`."""

    num_envs: int
    num_workers: int
    recv_size: int
    steps_per_second: float

    @property
    def threads(self) -> int:
        return 1


class ThreadedTrial(Trial):
    """Its `threads` are no field, so that every trial unpacks alike."""

    threads: int = 1


class Defeat(NamedTuple):
    """A setting's last race: who won it, and the setting's speed as a multiple of the winner's."""

    winner: Trial
    ratio: float


def winner_of(standings: Standings, challengers: Sequence[str], champion: str | None) -> str:
    """The first challenger is plain `step`, which the others have to beat by the margin too."""
    lock_step = challengers[0]
    ahead = list(challengers)
    if champion is not None:
        ahead = [name for name in ahead if standings.ratio(name, champion) >= _MARGIN]
        if not ahead:
            return champion
    fastest = max(ahead, key=lambda name: standings.ratio(name, lock_step))
    is_close = lock_step in ahead and not standings.ratio(fastest, lock_step) >= _MARGIN
    return lock_step if is_close else fastest


def why_not_best(trial: Trial, defeat: Defeat, best: Trial) -> str:
    winner, ratio = defeat
    way = "step()" if winner.recv_size == winner.num_envs else f"recv size {winner.recv_size}"
    setting = f"{winner.num_envs} envs, {winner.num_workers} workers and {way}"
    rival = "the best" if winner == best else setting
    if ratio >= _MARGIN:
        note = (
            f"Led {rival} by {ratio - 1:.1%}, but not every setting of that race: try more seconds."
        )
    elif ratio >= 1:
        note = (
            f"Led {rival} by {ratio - 1:.1%} round by round, short of the {_MARGIN - 1:.0%} needed."
        )
    elif ratio >= 0:
        note = f"Trailed {rival} by {1 - ratio:.1%} round by round."
    else:
        note = f"Could not be compared with {rival}, which made no steps: try more seconds."
    if winner != best:
        note += " That setting was beaten later."
    if trial[:2] != best[:2]:
        return f"{note} Its steps/s and the best's are from different races, and machines drift."
    return f"{note} The machine's speed changed between rounds." if ratio < 1 else note
