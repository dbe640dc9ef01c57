"""DoomMatch: its options, and the course of a match."""

import contextlib
import functools
import inspect
import operator
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
import vizdoom
from gymnasium.utils import seeding

from vecenv._core.checks import whole_number
from vecenv._core.imports import require
from vecenv.doom._arena import Arena
from vecenv.doom._env import DoomEnv
from vecenv.doom._frames import check_rendering, configure_screen
from vecenv.doom._game import Start, coming_game_seed, next_game_seed
from vecenv.doom._launch import EngineLauncher
from vecenv.doom._lockstep import Lockstep
from vecenv.doom._player import DoomPlayer, PlayerOptions
from vecenv.doom._rewards import RewardSettings
from vecenv.doom._scenarios import find_scenario, load_scenario
from vecenv.doom._spare import Spare
from vecenv.doom._variables import hint

if TYPE_CHECKING:
    from pettingzoo import ParallelEnv
else:
    ParallelEnv = require("pettingzoo", "pettingzoo").ParallelEnv

_MOST_PLAYERS = 8
_MOST_WITH_BOTS = 16
_MOST_VIEWS_IN_ONE_ROW = 3
_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(DoomEnv).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
}
_SETTABLE = ("reward_scale", "shaping", "skill", "map", "render_resolution", "render_mode")
_FIXED = {*_DEFAULTS, "scenario", "players", "network", "episode_timeout"}.difference(_SETTABLE)

_ByAgent = dict[str, Any]
_Steps = tuple[_ByAgent, _ByAgent, _ByAgent, _ByAgent, _ByAgent]


class DoomMatch(RewardSettings, ParallelEnv):
    """A deathmatch between agents, which repeats exactly. docs/doom.md has the details.

    Args:
        scenario: A bundled name such as "cig" or "multi_duel", or a .cfg path.
        players: From 2 to 8. The agents are "player_0", "player_1" and so on.
        network: "private" keeps the engines in a network namespace of their own. With "host"
            they listen on every interface of the machine.
        episode_timeout: The tics that a match lasts, or 0 for no limit. By default the scenario's
            limit, or two minutes if it has none.
        **options: Those of `DoomEnv`, for every player, except `demo_dir`. No bots join unless
            `bots` says so.
    """

    metadata = {  # noqa: RUF012
        "name": "doom_match",
        "render_modes": ["rgb_array"],
        "render_fps": vizdoom.DEFAULT_TICRATE,
    }
    skill: int
    map: str
    _never_pooled = ("audio", "classes")
    _refuses_reseeding = True
    _restore_point_every_episode = True  # A replay of earlier ones would start all their engines.
    _not_state = (  # Fixed options, and whatever `reset` makes anew.
        *("_arena", "_players", "_template", "observation_spaces", "action_spaces"),
        *("_match", "_render_engines", "_rendered_views", "_tic_pictures", "_tics_left", "agents"),
        *("_spare", "_level", "_counts_early_frags"),
    )

    def __init__(
        self,
        scenario: str | os.PathLike[str],
        players: int = 2,
        *,
        network: str = "private",
        episode_timeout: int | None = None,
        **options: Any,
    ) -> None:
        options = _checked_options(scenario, players, options)
        self.render_mode = options["render_mode"]
        self.render_resolution = options["render_resolution"]
        self._tics_per_step = whole_number("frame_skip", options["frame_skip"], 1)
        fps = vizdoom.DEFAULT_TICRATE / self._tics_per_step
        self.metadata = {**self.metadata, "render_fps": fps}
        config = find_scenario(scenario)
        self._log_title = f"doom/{config.stem}"
        self.possible_agents = [f"player_{number}" for number in range(players)]
        self.agents: list[str] = []
        self.np_random = seeding.np_random()[0]

        bots, each_players = options["bots"], PlayerOptions.of(options)
        self._arena = Arena(config, tuple(self.possible_agents), bots, episode_timeout, network)
        self._players: dict[str, DoomPlayer] = {}
        self.observation_spaces, self.action_spaces = {}, {}
        for agent in self.possible_agents:
            doom = load_scenario(config)
            player = self._players[agent] = DoomPlayer(
                doom, each_players, players - 1 + bots, config
            )
            self._template = self._arena.new_game(doom, player.observer.configure)
            self.observation_spaces[agent] = player.observer.make_space(doom)
            self.action_spaces[agent] = player.action_space
        self.reward_scale, self.shaping = options["reward_scale"], options["shaping"]
        level = self._template.first_level(options["skill"], options["map"])
        self.__dict__.update(level._asdict())

        buttons, configure = doom.get_available_buttons(), player.observer.configure
        begin = functools.partial(self._arena.begin, buttons=buttons, configure=configure)
        self._spare = Spare(begin, self._arena.end)
        self._match: Lockstep | None = None
        self._render_engines: Lockstep | None = None
        """More engines that play along at `render_resolution`, only to be looked at."""
        self._rendered_views: dict[str, np.ndarray] = {}
        self._tic_pictures: list[Any] | None = None
        """Those since the last `_render_tics`. None while they are not kept."""
        self._counts_early_frags = False
        self._tics_left: float = 0

    def __setattr__(self, name: str, value: Any) -> None:
        """PettingZoo has no `set_wrapper_attr`, so this is what `set_attr` reaches."""
        if name == "skill":
            self._template.checked_level(value, self.map)
        elif name == "map":
            self._template.checked_level(self.skill, value)
        elif name == "render_mode":
            check_rendering(value, None)
        elif name == "render_resolution":
            check_rendering(None, value)
        elif name in _FIXED:
            raise ValueError(
                f"A DoomMatch's {name} is fixed when it is made, so pass it as an option. "
                f"Only {', '.join(_SETTABLE)} can be set later."
            )
        super().__setattr__(name, value)

    def observation_space(self, agent: str) -> gymnasium.Space[Any]:
        """Return the observation space of this `agent`."""
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> gymnasium.Space[Any]:
        """Return the action space of this `agent`."""
        return self.action_spaces[agent]

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[_ByAgent, _ByAgent]:
        """Begin a match in new engines, and return the observations and infos by agent.

        Args:
            seed: Seeds the generator from which each match's game seed comes.
            options: May have a "skill" and a "map" for this one match.
        """
        self._level = level = self._template.level_for(options, self.skill, self.map)
        if seed is not None:
            self.np_random = seeding.np_random(seed)[0]
        start = Start(next_game_seed(self.np_random), level)
        self._stop()
        buttons = self._template.doom.get_available_buttons()
        configure = self._players["player_0"].observer.configure
        self._match = match = self._spare.take(start) or self._arena.begin(
            start, buttons, configure
        )
        if self.render_resolution is not None:
            self._render_engines = self._arena.begin(start, buttons, self._configure_render_engine)
        self._read_rendered_views()
        observations = {
            agent: player.begin_episode(match.engines[agent])
            for agent, player in self._players.items()
        }
        self._apply_reward_settings(player.rewards for player in self._players.values())
        self._rewards_changed = False
        self._tics_left = self._arena.tics
        self.agents = list(self.possible_agents)
        return observations, {agent: {} for agent in self.agents}

    def step(self, actions: _ByAgent) -> _Steps:
        """Hold each agent's entry of `actions` for a step, and return PettingZoo's five dicts.

        A dead player stays an agent and respawns. All players end the episode together.
        """
        return self._step_repeated(actions, 1)

    def render(self) -> np.ndarray | None:
        """The players' whole screens as RGB, side by side. Four or more take two rows."""
        if self.render_mode is None:
            return None
        rendered = self._rendered_views
        return _side_by_side(
            [
                rendered[agent] if rendered else player.view()
                for agent, player in self._players.items()
            ]
        )

    def close(self) -> None:
        """End the match's engines."""
        self._stop()
        self._spare.take(None)
        self._arena.close()

    def get_game_variables(self) -> dict[str, dict[str, float]]:
        """For each agent, the scenario's game variables and those added with `variables=`."""
        return {agent: player.game_variables() for agent, player in self._players.items()}

    def _render_tics(self, go_on: bool) -> list[Any]:
        """A picture for each tic since the last call, if that said to `go_on`."""
        pictures, self._tic_pictures = self._tic_pictures or [self.render()], [] if go_on else None
        return pictures

    def _step_repeated(self, actions: _ByAgent, repeats: int) -> _Steps:
        """Hold the actions for `repeats` steps. The engines render only the last tic."""
        match, agents = self._match, self.agents
        if not (match and agents):
            raise gymnasium.error.ResetNeeded("No Doom match is running. Call reset() first.")
        if missing := [agent for agent in agents if agent not in actions]:
            raise ValueError(f"{missing[0]} has no action. Every player needs one, even if dead.")
        buttons = {agent: self._players[agent].buttons(actions[agent]) for agent in agents}
        self._apply_reward_settings(player.rewards for player in self._players.values())
        tics = int(min(repeats * self._tics_per_step, self._tics_left))
        self._spare.start()
        try:
            held = match.hold(buttons, tics)
            if self._render_engines:
                self._play_in_render_engines(self._render_engines, buttons, tics)
        except BaseException:  # Engines that stopped within a tic would wait for each other.
            self._stop()
            raise
        self._tics_left -= tics

        observations, rewards = {}, {}
        for agent, player in self._players.items():
            state = None if held.map_ended else match.engines[agent].get_state()
            rewards[agent] = player.rewards.pay(held.rewards[agent])
            observations[agent] = player.observe(state)
        frags = match.scoreboard.frags
        if self._counts_early_frags:
            frags = [*map(operator.add, frags, match.scoreboard.early_frags)]
        terminated = held.map_ended or max(frags) >= self._arena.frag_limit
        truncated = not (terminated or self._tics_left)
        if terminated or truncated:
            self.agents = []
        flags = dict.fromkeys(agents, terminated), dict.fromkeys(agents, truncated)
        return observations, rewards, *flags, {agent: {} for agent in agents}

    def _begin_agent_step(self, max_pool: bool) -> None:
        for player in self._players.values():
            player.begin_agent_step(max_pool)

    def _cover_frames(self, frames: int, outermost_space: Callable[[str], Any]) -> None:
        """Make sound and text span `frames` steps, since only the last one's observations will be
        kept.
        """
        for agent, player in self._players.items():
            if player.observer.cover_frames(frames, outermost_space(agent)):
                self._stop()
                self._spare.take(None)

    def _expect_reset(self, seed: int | None) -> None:
        """The match that has just begun will likely be followed by `reset(seed=seed)`."""
        self._spare.expected = Start(coming_game_seed(self.np_random, seed), self._level)

    @contextlib.contextmanager
    def _as_in_old_checkpoints(self) -> Iterator[None]:
        """They count the frags before the first frame, also towards a `+fraglimit`."""
        with contextlib.ExitStack() as stack:
            for player in self._players.values():
                stack.enter_context(player.as_in_old_checkpoints())
            self._counts_early_frags = True
            stack.callback(setattr, self, "_counts_early_frags", False)
            yield

    def _observation_columns(self) -> tuple[list[str], str]:
        return self._players["player_0"].describe_columns()

    def _agent_extras(self) -> dict[str, dict[str, float]]:
        """Each player's figures of the latest match, for the logs."""
        match = self._match
        kills = dict(zip(match.engines, match.scoreboard.kills, strict=True)) if match else {}
        return {
            agent: player.figures() | {"kills": float(kills.get(agent, 0))}
            for agent, player in self._players.items()
        }

    def _stop(self) -> None:
        matches, self._match, self._render_engines = (self._match, self._render_engines), None, None
        self.agents, self._rendered_views = [], {}
        for player in self._players.values():
            player.end_episode()
        for match in filter(None, matches):
            self._arena.end(match)

    def _configure_render_engine(self, game: vizdoom.DoomGame, launcher: EngineLauncher) -> None:
        configure_screen(game, self.render_resolution, color=True, palette=None, buffers=())

    def _play_in_render_engines(
        self, engines: Lockstep, buttons: dict[str, list[float]], tics: int
    ) -> None:
        for length in [tics] if self._tic_pictures is None else [1] * tics:
            if engines.hold(buttons, length).map_ended:
                return
            self._read_rendered_views()
            if self._tic_pictures is not None:
                self._tic_pictures.append(self.render())

    def _read_rendered_views(self) -> None:
        engines = self._render_engines.engines if self._render_engines else {}
        self._rendered_views = {
            a: engine.get_state().screen_buffer for a, engine in engines.items()
        }


def _checked_options(scenario: Any, players: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The given options, checked, with DoomEnv's defaults for the rest."""
    if isinstance(scenario, vizdoom.DoomGame):
        raise TypeError(
            "A match needs an engine for each player, and a DoomGame cannot be copied. Put its "
            "settings in a .cfg file, and pass the path."
        )
    for name in given.keys() - _DEFAULTS.keys():
        choices = sorted({*_FIXED, *_SETTABLE} - {"demo_dir"})
        raise TypeError(f"DoomMatch has no option {name!r}. {hint(name, choices)}")
    options = _DEFAULTS | given
    if options["demo_dir"] is not None:
        raise ValueError(
            "A DoomMatch records no demos. Leave out demo_dir, and record the match from render()."
        )
    if whole_number("players", players, 2) > _MOST_PLAYERS:
        raise ValueError(f"A match has at most {_MOST_PLAYERS} players, not {players}.")
    bots = options["bots"] = 0 if options["bots"] is None else options["bots"]
    if players + whole_number("bots", bots, 0) > _MOST_WITH_BOTS:
        raise ValueError(
            f"{players} players leave room for {_MOST_WITH_BOTS - players} bots, not {bots}."
        )
    return options


def _side_by_side(views: list[np.ndarray]) -> np.ndarray:
    if len(views) <= _MOST_VIEWS_IN_ONE_ROW:
        return np.hstack(views)
    views = views + [np.zeros_like(views[0])] * (len(views) % 2)
    half = len(views) // 2
    return np.vstack([np.hstack(views[:half]), np.hstack(views[half:])])
