"""A match's frags and kills, from its first frame on. The engine has only kills less suicides."""

import vizdoom


class Scoreboard:
    """A seat is a player's number in the engines. The bots have the seats after the agents'."""

    def __init__(self, host: vizdoom.DoomGame, agents: int) -> None:
        self._host, self._latest = host, host.get_server_state()
        self.early_frags: list[int] = self._latest.players_frags
        """Those of the tics before the first frame, in which players telefrag each other."""
        self.frags = [0] * len(self.early_frags)
        self.kills = [0] * agents
        self._death_tics: dict[int, int] = {}
        """By seat, since the latest update."""

    def note_death(self, seat: int) -> None:
        """The player has died in the tic that was just played."""
        self._death_tics[seat] = self._host.get_episode_time() - 1

    def update(self) -> None:
        """Call it whenever the engines have drawn, as they report nothing in between."""
        before, self._latest = self._latest, self._host.get_server_state()
        frags, earlier_frags = self._latest.players_frags, before.players_frags
        if frags == earlier_frags and not self._death_tics:
            return
        self.frags = [now - early for now, early in zip(frags, self.early_frags, strict=True)]
        tics = zip(self._latest.players_last_kill_tic, before.players_last_kill_tic, strict=True)
        kill_tics = {seat: tic for seat, (tic, earlier) in enumerate(tics) if tic > earlier}
        for seat in range(len(self.kills)):
            gain = frags[seat] - earlier_frags[seat]
            self.kills[seat] += max(gain + self._suicide_hides_a_kill(seat, gain, kill_tics), 0)
        self._death_tics.clear()

    def _suicide_hides_a_kill(self, seat: int, gain: int, kill_tics: dict[int, int]) -> bool:
        """`kill_tics` has the time of the latest kill of each seat that has just made one."""
        if seat not in self._death_tics or seat not in kill_tics:
            return False
        if gain == 0:
            return True
        killed_by_another = any(
            tic >= self._death_tics[seat] for other, tic in kill_tics.items() if other != seat
        )
        # A rocket that kills several opponents and its owner does so in one tic.
        return not killed_by_another and kill_tics[seat] == self._death_tics[seat]
