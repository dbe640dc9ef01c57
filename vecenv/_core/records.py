"""The named records that travel in commands and replies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode

from vecenv._core.columns import TABLES, PipedRows
from vecenv._core.infos import Form
from vecenv._core.pickling import PackedError

record_of: Any = tuple.__new__
"""`record_of(Record, values)` is `Record(*values)`, at a third of the cost."""


class StepRules(NamedTuple):
    """How a worker steps its envs."""

    autoreset_mode: AutoresetMode
    frame_skip: int
    max_pool: bool
    env_index_offset: int
    report_starts: bool
    keeps_episodes: bool
    reset_ahead: bool
    info_keywords: tuple[str, ...]
    replay: bool | str


class Description(NamedTuple):
    """The reply to BUILD. Equal spaces are one object, so they are pickled once."""

    observation_spaces: list[Space[Any]]
    action_spaces: list[Space[Any]]
    reward_space: Space[Any] | None
    reward_shape: tuple[int, ...]
    metadata: dict[str, Any]
    render_mode: str | None
    name: str
    """What a checkpoint must agree in."""
    title: str
    """What monitor files say."""
    extra_names: list[str]
    spec: bytes
    """Env 0's, still pickled, because unpickling imports whatever it refers to."""
    columns: list[tuple[list[str], str]]
    """For each env, its names for the numbers that it observes, and advice if the envs differ."""


class EnvReset(NamedTuple):
    """One env's part in a RESET."""

    env_id: int
    seed: int | None
    root_seed: int | None
    """A new root for the seeds of its episodes."""
    options: Any


class FirstReset(NamedTuple):
    seed: int | None
    matters: bool
    """Whether it set up something that is not stored, so that a new env needs one too."""


class StateMigration(Protocol):
    """How a worker reads a state of an older checkpoint. `attributes` are its env's."""

    def read(self, attributes: Any, left: set[str]) -> tuple[set[str], Any]:
        """The keys to leave as they are, and what makes values of the state's trees."""

    def digests(self, attributes: Any, stored: dict[str, int]) -> dict[str, int]:
        """Those of the state's digests that can be compared with today's."""


ReplayMigration = Callable[[Any, Any, Callable[..., Any]], Any]
"""Brings back an episode of an older checkpoint that today's replay does not arrive at. It gets the
env, the tree of its observations, and a function that replays. The result is the info, or None.
"""


class EnvState(NamedTuple):
    """An env's state at one moment, as far as it is plain data. Keys are "Layer.attribute"."""

    attributes: dict[str, Any]
    """A tree for each that has changed since the env was built."""
    left: list[str]
    """Those that cannot be taken, and are left as they are."""
    sharing: list[str]
    """Those that have an object in common, and so come back together."""
    digests: dict[str, int]
    """Of the others, as the factory made them."""
    unstored: dict[str, int]
    """A fingerprint for each that is no plain data, and has changed since the first reset."""
    set_orders: dict[str, int]
    """A fingerprint for each that holds a set."""
    state_dicts: dict[str, bytes]
    """Pickled, by layer."""
    first_reset: FirstReset | None
    complete: bool
    """Whether the env has no other state, for all that shows."""
    error: str | None = None
    generators: Any = None
    """The global ones of its worker."""
    uses_globals: bool = False
    """Whether that worker's envs draw from them."""
    simulators: Mapping[str, list[Any]] = {}
    """By label, what only a snapshot takes, and afterwards those that a restore has altered."""
    layers: tuple[str, ...] = ()
    """In a snapshot, the names of the env and its wrappers."""
    hash_seed: int | None = None
    """In a snapshot, stands for its process's, if the order of one of its sets depends on that."""
    variables: "EnvState | None" = None
    """The state of its worker's module and class variables, unless they are as they were built."""
    caches: tuple[str, ...] = ()
    """In a state of variables, the dicts that have only ever gained entries."""
    migration: StateMigration | None = None


class Taken(NamedTuple):
    """One env's part in the reply to a GET_STATE for a snapshot."""

    state: EnvState
    can_be_copied: bool
    is_whole: bool
    """Whether `state` is all of the env, for all that a look shows."""
    doubts: Any
    """Equal for snapshots of which one trial says enough."""
    stream: int
    info: dict[str, Any]
    obstacle: str


class Verdict(NamedTuple):
    """The reply to TRY: how a snapshot is restored."""

    is_replayed: bool
    was_tried: bool = True
    refusal: str = ""
    """Why neither way is exact, if that is so."""
    refusal_if_shared: str = ""
    """Why it is not in a worker that has other envs too."""
    harmless: frozenset[str] = frozenset()
    """The keys that do not come back, and without which the env has played the same."""
    harmless_variables: frozenset[str] = frozenset()


class Candidate(NamedTuple):
    """One env's part in a CHECK: as much of a snapshot as tells whether it fits."""

    env_id: int
    digests: dict[str, int]
    layers: tuple[str, ...]
    structures: dict[str, Any]
    """Of its simulators, by label."""
    uses_globals: bool
    has_globals: bool
    variables: EnvState | None
    """Without their trees."""
    hash_seed: int | None
    verdict: Verdict
    is_reseeded: bool
    set_since: list[str]
    """The env's `set_attr`s that the snapshot lacks."""


class Midway(NamedTuple):
    """Where an env stands in its episode."""

    observation: list[Any]
    total_reward: Any
    length: int
    finished: bool


class RestorePoint(NamedTuple):
    """An env just before a reset, or `midway`: all that it takes to play on from there."""

    seed: int | None
    generator: Any
    """Without a seed, what `ManagedEnv.generator_state` gave."""
    state: EnvState | None
    """A checkpoint of version 1 has none."""
    options: Any = None
    after_reset: EnvState | None = None
    """Only where `state` may lack something, to tell whether the reset made that anew."""
    stream: int | None = None
    """What stands for the env in the seeds of its episodes. By default, its index."""
    midway: Midway | None = None
    """Where a snapshot has put the env, with a `state` that is whole."""
    info: Mapping[str, Any] = {}
    """What the env had last reported there."""

    def at_risk(self) -> list[str]:
        """The keys that are not stored, and that the reset did not put back as the first did."""
        before = self.state.unstored if self.state else ()
        return [key for key in before if self.after_reset and key in self.after_reset.unstored]


class EpisodeStart(NamedTuple):
    env_id: int
    number: int
    restore_point: RestorePoint | None
    """The parent knows the options, and adds them."""


FINAL_OBSERVATIONS = len(TABLES)
Loose = dict[tuple[int, int], Any]
"""Values that fit no column, by their table or `FINAL_OBSERVATIONS`, and by env."""


class Report(NamedTuple):
    """The reply to RESET, and to a STEP of which the columns do not say it all."""

    forms: dict[int, Form]
    """Those that the worker has learnt in this step."""
    loose: Loose
    starts: list[EpisodeStart]
    piped: PipedRows
    seconds: float
    """How long the steps took."""


class CallResult(NamedTuple):
    """One env's part in the reply to CALL: a pickled value, or an error."""

    value: bytes
    error: PackedError | None = None
    only_read: bool = False
    """Whether it has only read an attribute, and so changed nothing."""


class Frozen(NamedTuple):
    """The reply to FREEZE."""

    pid: int | None
    obstacle: str
    """Why there is no copy, if there is none."""
    seconds: float


class Restored(NamedTuple):
    """One env's part in the reply to RESTORE or CATCH_UP."""

    info: dict[str, Any]
    lost: str | None = None
    """Why its episode is truncated, if it is."""
    doubt: str | None = None
    """Why it may go on differently, though it has arrived."""
    doubted: frozenset[str] = frozenset()
    """The keys that have not come back."""
    observation: list[Any] | None = None
    """Today's, if an older checkpoint has another one for the same moment."""


class WorkerTimes(NamedTuple):
    """The reply to PROFILE, in seconds since the last one."""

    steps: float
    resets: float
    transport: float
    policy: float
    on_cores: float
    """In which the worker and its children ran, or were ready to. NaN if that is not known."""
    layers: dict[str, float]
    """Of `steps`, in each wrapper and in the env itself, if that was asked for."""


class Failure(NamedTuple):
    """The reply in place of any other, if an exception stopped the command."""

    error: PackedError
    env_id: int
    progress: int
    step: int


class Attribute(NamedTuple):
    """A `set_attr`."""

    name: str
    value: Any
    outermost: bool
    """Whether it goes on the outermost wrapper, whichever layer has that name."""

    def set_on(self, env: Any) -> None:
        if self.outermost:
            setattr(env, self.name, self.value)
        else:
            env.set_wrapper_attr(self.name, self.value)


class MethodCall(NamedTuple):
    """A `call`, which may have changed the env."""

    function: bytes


class Reseed(NamedTuple):
    """A new seed for all of an env's generators."""

    seed: int


Event = Attribute | MethodCall | Reseed | EnvState | list[np.ndarray]
"""A list holds a run of actions, with a column for each leaf."""


@dataclass(slots=True)
class EnvHistory:
    """An env's latest restore point, what was done since, and where that led."""

    restore_point: RestorePoint
    first_episode: int
    events: list[Event] = field(default_factory=list)
    steps: int = 0
    """How many actions there have been since the restore point."""
    called: bool = False
    lost: str | None = None
    """Why it cannot be replayed, if it cannot."""
    # Of the current episode.
    finished: bool = False
    observation: list[Any] = field(default_factory=list)
    total_reward: Any = 0.0
    length: int = 0

    def attributes(self) -> list[Attribute]:
        return [event for event in self.events if isinstance(event, Attribute)]


@dataclass(slots=True)
class EnvRecord:
    """All that a new worker needs to take over an env."""

    env_id: int
    root_seed: int | None = None
    """Set when every episode's seed is derived from it."""
    next_episode: int = 0
    task: Any = None
    attributes: list[Attribute] = field(default_factory=list)
    """The latest of each name from before `history` began."""
    history: EnvHistory | None = None
    latest: EnvState | None = None
    """In a checkpoint, or a snapshot that is replayed, the env's state when that was taken."""
    migration: ReplayMigration | None = None
    has_other_neighbours: bool = False
    """Whether it is from a checkpoint whose workers divided the envs in another way."""
    # Only a snapshot has these.
    verdict: Verdict | None = None
    reseed: Reseed | None = None
    """For when the env is back."""

    @property
    def is_replayed_snapshot(self) -> bool:
        return self.verdict is not None and self.verdict.is_replayed

    @property
    def state(self) -> EnvState | None:
        """The last one that is known."""
        return self.latest or (self.history.restore_point.state if self.history else None)

    def all_attributes(self) -> list[Attribute]:
        return self.attributes + (self.history.attributes() if self.history else [])
