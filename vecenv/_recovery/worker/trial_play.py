"""The plays of a trial. Each wrecks the envs, and so runs in a throwaway fork of the worker."""

import contextlib
import copy
import dataclasses
import itertools
import os
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import gymnasium
import numpy as np

from vecenv._core.columns import FINAL_INFOS
from vecenv._core.masks import MASK_METHOD, find_mask, flatten_mask, sample_legal
from vecenv._core.records import FINAL_OBSERVATIONS, EnvRecord, EnvState, Restored
from vecenv._core.trees import Tree
from vecenv._engine.worker.env import ManagedEnv
from vecenv._engine.worker.group import EnvGroup
from vecenv._engine.worker.status import PROGRESS
from vecenv._recovery.state.flatten import serialized
from vecenv._recovery.state.foreign import UNREADABLE
from vecenv._recovery.state.tracker import StateTracker
from vecenv._recovery.state.variables import AS_BUILT, differing
from vecenv._recovery.worker.shared import SharedState

_STEPS_BEFORE_RESET, _STEPS_AFTER_RESET, _STEPS_TO_MOVE_AWAY = 48, 24, 5
_SECONDS_FOR_A_SLOW_ENV, _FEWEST_STEPS = 0.5, 6
_OTHER_SEED = 20_011
_MOST_DEPTH, _MOST_SHOWN = 4, 8
_RESET = object

ANYTHING = "(not stored)"
Values = dict[str, str]
"""What a step gave, as text by name, such as "the reward" or "info['lives']"."""


class OriginalPlay(NamedTuple):
    """How the env plays on if it is not restored."""

    actions: list[Any]
    """With `_RESET` in place of one, so that the play reaches a later episode."""
    steps: list[Values]
    episode_starts: list[int]
    moved: frozenset[str]
    """The keys that are no plain data, and that the play has changed."""
    remade: frozenset[str]
    """Those of them for which the reset has made new objects."""
    opaque: frozenset[str]
    moved_variables: frozenset[str]
    variables: EnvState
    """At the end, and without their trees."""
    drew: bool
    """Whether it drew from a generator that the envs of a process share."""
    drawn_variables: frozenset[str]
    stays_copyable: bool


class Branches(NamedTuple):
    """How the envs play on after a restore."""

    steps: list[list[Values]]
    """Of each env."""
    lost: str = ""
    """Why the restore itself has failed."""
    doubted: frozenset[str] = frozenset()


class TrialPlayer:
    """The first of the `targets` stands where the snapshot was taken. The other is one like it."""

    def __init__(
        self,
        group: EnvGroup,
        targets: list[ManagedEnv],
        trackers: dict[int, StateTracker],
        shared: SharedState,
        actions: Tree,
        restore: Callable[[list[EnvRecord]], dict[int, Restored]],
    ) -> None:
        self._group, self._targets, self._trackers = group, targets, trackers
        self._source, self._tracker = targets[0], trackers[targets[0].env_id]
        self._shared, self._restore = shared, restore
        self._space = copy.deepcopy(actions.space)
        self._space.seed(0)
        self._generator = np.random.default_rng(0)
        self.renders = self._source.wrapped.render_mode in ("rgb_array", "ansi")

    def play_original(self) -> OriginalPlay:
        """An env that raises, as on an action that no mask forbade, is played up to there."""
        env, tracker, shared = self._source, self._tracker, self._shared
        variables, before = shared.variables.take(thorough=True), self._unstored()
        structures, stays_copyable = tracker.structures(), True
        shared.generators.adopt(None, in_use=False)
        steps: list[Values] = []
        actions, starts, moved, remade = [], [], set(), set()
        with contextlib.suppress(Exception), self._group.replaying():
            for length in (_STEPS_BEFORE_RESET, _STEPS_AFTER_RESET):
                if steps:
                    earlier = self._unstored()
                    moved |= _moved(before, earlier)
                    steps.append(self._step(env, _RESET))
                    actions.append(_RESET)
                    starts.append(len(steps) - 1)
                    remade = _remade(earlier, self._unstored())
                deadline = time.monotonic() + _SECONDS_FOR_A_SLOW_ENV
                for played in range(1, length + 1):
                    episode, action = env.next_episode, self._legal_action(env)
                    steps.append(self._step(env, action))
                    actions.append(action)
                    starts += [len(steps) - 1] * (env.next_episode > episode)
                    stays_copyable &= not env.length or tracker.can_copy_simulators()
                    shared.variables.take()  # It notices a dict whose entries change.
                    if played >= _FEWEST_STEPS and time.monotonic() > deadline:
                        break
                steps[-1] |= self._attributes(env)
        after = self._unstored()
        opaque = {key for key, (seen, _) in (before | after).items() if seen == UNREADABLE}
        at_the_end = shared.variables.take(thorough=True) or AS_BUILT
        tracker.forget_assets()
        return OriginalPlay(
            actions,
            steps,
            starts,
            frozenset(moved | remade | _moved(before, after)),
            frozenset(remade),
            frozenset(opaque),
            frozenset(differing(variables, at_the_end)),
            at_the_end._replace(attributes={}),
            shared.generators.drew_since_set() or bool(shared.variables.drawn),
            frozenset(shared.variables.drawn),
            stays_copyable and tracker.structures() == structures,
        )

    def play_again(self, original: OriginalPlay) -> Branches:
        """Play the original's actions with no restore, to learn what differs anyway, as readings of
        the clock do.
        """
        return Branches(self._follow(original, [self._source]))

    def play_restored(self, original: OriginalPlay, record: EnvRecord) -> Branches:
        lacks = self._tracker.take_copy().lacks if not record.is_replayed_snapshot else frozenset()
        self._follow(original, [self._source])
        self._move_away(self._targets[-1], _OTHER_SEED)
        if not all(self._fits(env, record) for env in self._targets):
            return Branches([], "its simulator changes its structure, textures or meshes")
        outcomes = self._restored(record, self._targets)
        if lost := next((outcome.lost for outcome in outcomes if outcome.lost), ""):
            return Branches([], lost)
        steps = self._follow(original, self._targets)
        doubted = lacks.union(*(outcome.doubted for outcome in outcomes))
        return Branches(steps, "", doubted)

    def play_without(self, original: OriginalPlay, key: str, is_variable: bool) -> Branches:
        """Play again, with the key's value replaced by an object that can be written to, and cannot
        be read.
        """
        holders = self._shared.variables.namespaces if is_variable else self._tracker.layers
        holders.set(key, _WriteOnly())
        return self.play_again(original)

    def play_with_empty_cache(self, original: OriginalPlay, key: str) -> Branches:
        self._shared.variables.namespaces.variables()[key].clear()
        return self.play_again(original)

    def keeps_the_picture(self, record: EnvRecord) -> bool:
        expected, env = self._picture(self._source), self._targets[-1]
        if not record.is_replayed_snapshot:
            # As an env that has never rendered, and so has no canvas.
            tracker = self._trackers[env.env_id]
            tracker.put(AS_BUILT)
            tracker.first_reset = None
        are_equal = True
        for _ in ("into an env that has not rendered", "into one that has"):
            self._move_away(env)
            if not self._fits(env, record):
                break
            self._restored(record, [env])
            are_equal &= self._picture(env) == expected
            self._move_away(env)
            self._picture(env)
        return are_equal

    def last_picture(self, original: OriginalPlay, renders_each_step: bool) -> Values:
        """The two differ if rendering leaves traces, as in a trail that fades."""
        with self._group.replaying():
            for action in itertools.takewhile(lambda each: each is not _RESET, original.actions):
                if renders_each_step:
                    self._picture(self._source)
                self._step(self._source, action)
        return self._picture(self._source)

    def _step(self, env: ManagedEnv, action: Any) -> Values:
        group, results = self._group, {}
        group.status[PROGRESS] += 1
        if action is _RESET:
            info = group.begin_episode(env, None, env.task)
        else:
            finals, columns = group.play_again(env, action), group.output.columns
            results, info = {"the reward": columns.rewards[env.row]}, dict(env.info or {})
            if columns.ended[env.row]:
                results |= {x: bool(columns.ends[x][env.row]) for x in ("terminated", "truncated")}
                results["final_obs"] = finals.get((FINAL_OBSERVATIONS, env.env_id))
                results["final_info"] = finals.get((FINAL_INFOS, env.env_id))
        results |= {"the observation": env.observation, "info": info}
        return {name: text for each in results.items() for name, text in _as_text(*each)}

    def _follow(self, original: OriginalPlay, envs: list[ManagedEnv]) -> list[list[Values]]:
        """The envs take turns, so that whatever they have in common shows."""
        played: list[list[Values]] = [[] for _ in envs]
        with self._group.replaying():
            for action, expected in zip(original.actions, original.steps, strict=True):
                for env, steps in zip(envs, played, strict=True):
                    try:
                        if action is not _RESET:
                            self._mask_of(env)  # Asking for it may change an attribute.
                        steps.append(self._step(env, action))
                    except Exception as error:
                        steps.append({"the exception": repr(error)[:200]})
                        return played
                    if "the attributes" in expected:
                        steps[-1] |= self._attributes(env)
        return played

    def _move_away(self, env: ManagedEnv, seed: int | None = None) -> None:
        """Into another episode. A seed changes more, and can take far longer, as on Atari."""
        tracker = self._trackers[env.env_id]
        with contextlib.suppress(Exception), self._group.replaying():
            self._group.begin_episode(env, seed, self._source.task)
            if not tracker.first_reset:
                tracker.note_first_reset(seed)
            for _ in range(_STEPS_TO_MOVE_AWAY):
                self._step(env, self._legal_action(env))

    def _fits(self, env: ManagedEnv, record: EnvRecord) -> bool:
        assert record.state
        tracker = self._trackers[env.env_id]
        return record.is_replayed_snapshot or tracker.has_structures_of(record.state)

    def _restored(self, record: EnvRecord, envs: list[ManagedEnv]) -> list[Restored]:
        records = [dataclasses.replace(copy.deepcopy(record), env_id=env.env_id) for env in envs]
        try:
            return [*self._restore(records).values()]
        except Exception as error:
            return [Restored({}, f"restoring it raises {error!r:.200}")]

    def _legal_action(self, env: ManagedEnv) -> Any:
        action, mask = self._space.sample(), self._mask_of(env)
        if mask is not None:
            with contextlib.suppress(ValueError):  # It is a mask of something else.
                row = flatten_mask(mask, self._space, "")
                return sample_legal(self._space, action, iter(row), self._generator)
        return action

    def _mask_of(self, env: ManagedEnv) -> Any:
        if env.finished:
            return None
        if env.hooks.joint_mask:
            return env.hooks.joint_mask()
        source, mask = find_mask(env.observation, env.info)
        if not source and env.wrapped.has_wrapper_attr(MASK_METHOD):
            method = env.wrapped.get_wrapper_attr(MASK_METHOD)
            return method() if callable(method) else method
        return mask

    def _picture(self, env: ManagedEnv) -> Values:
        self._group.status[PROGRESS] += 1
        return dict(_as_text("", env.wrapped.render()))

    def _attributes(self, env: ManagedEnv) -> Values:
        """They show a difference long before a reward may."""
        state = self._trackers[env.env_id].take()
        texts = {key: f"#{zlib.crc32(serialized(x))}" for key, x in state.attributes.items()}
        texts |= dict.fromkeys([*state.left, *state.set_orders], ANYTHING)
        return {"the attributes": "", **{f"the attribute {k}": text for k, text in texts.items()}}

    def _unstored(self) -> dict[str, tuple[int, Any]]:
        """For each key that is no plain data, a fingerprint and the object that is to blame."""
        attributes = self._tracker.attributes
        look = attributes.look()
        seen = attributes.fingerprints(look, thorough=True)
        keys = (seen.keys() | look.unstorable.keys()) - self._tracker.keys_of_simulators(look)
        return {key: (seen.get(key, 0), look.unstorable.get(key)) for key in keys}


class _WriteOnly:
    """Whatever is done with it gives itself. If anything comes to depend on it, the fork ends."""

    def _itself(self, *_: Any, **__: Any) -> "_WriteOnly":
        return self

    def _is_read(self, *_: Any, **__: Any) -> NoReturn:
        os._exit(1)  # An env could catch an exception.

    def __getattr__(self, name: str) -> "_WriteOnly":
        return self._is_read() if name.startswith("__array") else self

    def __format__(self, _: str) -> str:
        return ""

    __call__ = __next__ = __getitem__ = __setitem__ = _itself
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _itself
    __bool__ = __len__ = __iter__ = __contains__ = __hash__ = __index__ = __float__ = _is_read
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _is_read


def _moved(before: dict[str, tuple[int, Any]], after: dict[str, tuple[int, Any]]) -> set[str]:
    keys = before.keys() | after.keys()
    return {key for key in keys if before.get(key, (None,))[0] != after.get(key, (None,))[0]}


def _remade(before: dict[str, tuple[int, Any]], after: dict[str, tuple[int, Any]]) -> set[str]:
    keys = before.keys() | after.keys()
    return {k for k in keys if before.get(k, (0, None))[1] is not after.get(k, (0, None))[1]}


def _as_text(name: str, value: Any, depth: int = _MOST_DEPTH) -> Iterator[tuple[str, str]]:
    """Each leaf with its name. Large ones are given as "#" and a checksum."""
    if hasattr(value, "detach"):
        value = value.numpy(force=True)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        is_short = value.size <= _MOST_SHOWN
        yield name, repr(value.tolist()) if is_short else f"#{zlib.crc32(value.tobytes())}"
    elif isinstance(value, int | float | str | bytes | None):
        yield name, text if len(text := repr(value)) < 100 else f"#{zlib.crc32(text.encode())}"
    elif depth and isinstance(value, dict):
        for key, part in value.items():
            yield from _as_text(f"{name}[{key!r}]", part, depth - 1)
    elif depth and isinstance(value, list | tuple | np.ndarray):
        yield from _as_text(
            name, dict(enumerate(np.ravel(value) if hasattr(value, "flat") else value)), depth
        )
    elif depth and hasattr(value, "__dict__") and not isinstance(value, gymnasium.Env | type):
        yield from _as_text(name, vars(value), depth - 1)
