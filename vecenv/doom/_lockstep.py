"""The engines of one match, stepped so that the match repeats.

An engine plays a tic once it has every player's command for it. One that has joined sends its
commands a tic ahead. So if one thread steps them a tic at a time, the host first, none ever waits,
and timing decides nothing.
"""

import signal
import threading
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np
import vizdoom

from vecenv.doom._game import Game, Start
from vecenv.doom._launch import ENGINE_ERRORS, EngineLauncher
from vecenv.doom._lobby import Network, gather

_TICS_TO_FALL_IN = 11
_FIRST_PATIENCE_SECONDS = 0.004
_FIRST_FRAME_TIC = 16
_TICS_TO_RESPAWN_AND_LOSE_PROTECTION = 5 * vizdoom.DEFAULT_TICRATE
# Prediction shows a joiner its own next tic, and the dead's scoreboard shows network delays.
_SAME_VIEW_FOR_ALL = "+cl_noprediction 1 +sb_deathmatch_enable 0 +sb_teamdeathmatch_enable 0"
_LACK_OF_STARTS = (
    " If the map has fewer deathmatch starts than players, a respawn may have crashed it. Then add "
    "+sv_spawnfarthest 0 to game_args."
)


class Held(NamedTuple):
    """What came of holding some buttons."""

    rewards: dict[str, float]
    """The scenario's, by player."""
    map_ended: bool


class Lockstep:
    """One match, from the start of its engines. `games` has one for each player in `names`."""

    def __init__(
        self, games: Sequence[Game], names: Sequence[str], start: Start, bots: int, network: Network
    ) -> None:
        # Doom moves and spawns players in the order of their numbers, so those are drawn by lot.
        order = np.random.default_rng(start.seed).permutation(len(names))
        self._names = [names[position] for position in order]
        self._games = list(games)
        self._watchdog: EngineWatchdog | None = None
        self._late_buttons: list[float] = [0.0] * games[0].doom.get_available_buttons_size()
        self._dead = [False] * len(games)
        self._just_died = False
        first_frame = max(_FIRST_FRAME_TIC, games[0].doom.get_episode_start_time())
        for game in games:
            game.doom.set_episode_start_time(1)  # `init` would play those tics out of step.
            game.doom.add_game_args(_SAME_VIEW_FOR_ALL)
        with ThreadPoolExecutor(len(games), "vecenv-doom-start") as threads:
            try:
                gather(games, self._names, start, network, threads)
                self._take_seats()
                self._fall_in(threads)
                self._await_first_frame(first_frame, bots)
            except BaseException:
                self.close()
                raise

    def hold(self, buttons: dict[str, list[float]], tics: int) -> Held:
        """Play some tics, and render the last."""
        engines, host = self._engines, self._host
        rewards = dict.fromkeys(self._names, 0.0)
        engine = host
        try:
            for name, engine in self.engines.items():
                # A joiner's buttons act a tic after they are pressed, so the host's wait too.
                engine.set_action(self._late_buttons if engine is host else buttons[name])
            self._late_buttons = buttons[self._names[0]]
            for tic in range(1, tics + 1):
                # An engine reports rewards and frags only as it renders, and never once its map has
                # ended. Maps such as `multi` end on the tic after a death.
                render = tic == tics or self._just_died
                for engine in engines:
                    engine.advance_action(1, render)
                if render:
                    for name, engine in self.engines.items():
                        rewards[name] += engine.get_last_reward()
                engine = host
                self._note_deaths()
                if render:
                    self.scoreboard.update()
                if host.is_episode_finished():
                    return Held(rewards, map_ended=True)
                if tic == 1:
                    host.set_action(self._late_buttons)
        except ENGINE_ERRORS as error:
            raise self._death(engines.index(engine)) from error
        return Held(rewards, map_ended=False)

    def is_alive(self) -> bool:
        return all(game.is_alive() for game in self._games)

    def close(self) -> None:
        if self._watchdog:
            self._watchdog.dismiss()
        for game in self._games:  # Asked to quit, each would take its time to tell the others.
            game.launcher.signal_engine(signal.SIGKILL)
        for game in self._games:
            game.close()

    def _note_deaths(self) -> None:
        were_dead, self._dead = self._dead, [engine.is_player_dead() for engine in self._engines]
        self._just_died = False
        if self._dead != were_dead:
            for seat, is_dead in enumerate(self._dead):
                if is_dead and not were_dead[seat]:
                    self._just_died = True
                    self.scoreboard.note_death(seat)

    def _take_seats(self) -> None:
        self._games.sort(key=_player_number)  # Joiners arrive in any order.
        self._engines = [game.doom for game in self._games]
        self._host = self._engines[0]
        self.engines = dict(zip(self._names, self._engines, strict=True))
        """In the order of the players' numbers."""
        self.scoreboard = Scoreboard(self._host, len(self._engines))
        self._watchdog = EngineWatchdog([game.launcher for game in self._games])

    def _await_first_frame(self, tic: int, bots: int) -> None:
        idle = dict.fromkeys(self._names, self._late_buttons)
        # Doom may start two players on one spot, which kills the first.
        self.began_with_death = any(engine.is_player_dead() for engine in self._engines)
        if self.began_with_death:
            self.hold(idle, _TICS_TO_RESPAWN_AND_LOSE_PROTECTION)
        for _ in range(bots):
            self._host.send_game_command("addbot")
        self.hold(idle, tic - 1 - _TICS_TO_FALL_IN)
        self.scoreboard = Scoreboard(self._host, len(self._engines))

    def _fall_in(self, threads: Executor) -> None:
        """Play the first tics, in which the joiners get ahead.

        A joiner does so on finding that the host has sent a tic's command before it. Until all
        have, the host cannot finish a tic alone.
        """
        in_step = False
        for tic in range(_TICS_TO_FALL_IN):
            if in_step:
                for seat in range(len(self._engines)):
                    self._play_idle_tic(seat)
                continue
            host = threads.submit(self._play_idle_tic, 0)
            in_step = not wait([host], _FIRST_PATIENCE_SECONDS * 2**tic).not_done
            joiners = [threads.submit(self._play_idle_tic, s) for s in range(1, len(self._engines))]
            for played in (host, *joiners):
                played.result()
        if not in_step:
            raise vizdoom.ViZDoomErrorException(
                "The Doom engines of this match did not fall into step. Remove network settings "
                "such as -dup and -netmode from game_args."
            )

    def _play_idle_tic(self, seat: int) -> None:
        try:
            self._engines[seat].advance_action(1, False)
        except ENGINE_ERRORS as error:
            raise self._death(seat) from error

    def _death(self, called: int) -> Exception:
        """The engine that failed a call may only have been killed for waiting on a dead one."""
        first = self._watchdog.first_dead if self._watchdog else None
        return vizdoom.ViZDoomErrorException(
            f"The Doom engine of {self._names[called if first is None else first]} died, which "
            "ends the match. reset() begins another, and MultiAgentVecEnv's max_restarts heals it."
            + (_LACK_OF_STARTS if any(self._dead) else "")
        )


def _player_number(game: Game) -> float:
    return game.doom.get_game_variable(vizdoom.GameVariable.PLAYER_NUMBER)


# A match's frags and kills, from its first frame on. The engine has only kills less suicides.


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
        """Call it whenever the engines have rendered, as they report nothing in between."""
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


# Engines wait for ever for a dead peer, and ViZDoom waits for ever for them.

_LIFE_CHECK_SECONDS = 0.1


class EngineWatchdog:
    """Kills all the engines of a match once one has died, so that every call to them fails."""

    def __init__(self, launchers: list[EngineLauncher]) -> None:
        self.first_dead: int | None = None
        """A position in `launchers`."""
        self._launchers = launchers
        self._dismissed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="vecenv-doom-match", daemon=True)
        self._thread.start()

    def dismiss(self) -> None:
        self._dismissed.set()
        self._thread.join()

    def _watch(self) -> None:
        while self.first_dead is None:
            if self._dismissed.wait(_LIFE_CHECK_SECONDS):
                return
            dead = (seat for seat, each in enumerate(self._launchers) if each.process_has_ended())
            self.first_dead = next(dead, None)
        for launcher in self._launchers:
            launcher.signal_engine(signal.SIGKILL)
