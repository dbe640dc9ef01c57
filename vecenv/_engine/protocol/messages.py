"""Commands, replies and their framing. docs/architecture.md describes the conversation."""

import enum
import pickle
import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cloudpickle
from gymnasium import Space
from gymnasium.vector import AutoresetMode


class Command(enum.IntEnum):
    """A worker answers commands in order, and each reply repeats its command's code."""

    GET_SPACES = enum.auto()
    ATTACH = enum.auto()
    RESET = enum.auto()
    STEP = enum.auto()
    STEP_NESTED = enum.auto()
    RENDER = enum.auto()
    CALL = enum.auto()
    SET_ATTR = enum.auto()
    RESTORE = enum.auto()
    PROFILE = enum.auto()
    ECHO = enum.auto()
    CLOSE = enum.auto()


FAILED = 0
"""The code of a reply that holds an exception instead of a result."""

HEADER = struct.Struct("<IB")
"""Every message starts with the size of its body, and its code."""

STEP_HEADER = struct.Struct("<IBBcB")
"""STEP adds a slot, a dtype character and flags. Raw actions follow, on an 8-byte boundary."""
LISTED = 1
"""A flag: only some envs step, and their ids follow the actions as C ints."""
WHOLE = 2
"""A flag: the actions are those of all workers' envs."""
TIMED = 4
"""A flag: answer with a `Report` in any case."""

PLAIN_STEP_REPLY = HEADER.pack(0, Command.STEP)
CODE_AT = HEADER.size - 1
STEP_CODE = int(Command.STEP)
"""For the hot path, where looking up an enum member is slow."""
READ_BYTES = 1 << 16
_STEP_FIELDS = STEP_HEADER.size - HEADER.size


def dumps(value: Any) -> bytes:
    """Pickle at C speed, unless that takes cloudpickle (local classes, lambdas)."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError):
        return bytes(cloudpickle.dumps(value))


def frame(code: int, body: bytes) -> bytes:
    return HEADER.pack(len(body), code) + body


def command(code: Command, *arguments: Any) -> bytes:
    """A command message. cloudpickle carries what the caller defined in `__main__`."""
    return frame(code, cloudpickle.dumps(arguments))


def take_message(inbox: bytearray) -> bytes | None:
    """Remove and return the first message of `inbox`, if all of it has arrived."""
    if len(inbox) < HEADER.size:
        return None
    end = HEADER.size + HEADER.unpack_from(inbox)[0]
    if len(inbox) < end:
        return None
    message = bytes(memoryview(inbox)[:end])
    del inbox[:end]
    return message


def step_header(body_bytes: int, slot: int, character: str, flags: int) -> bytes:
    size = _STEP_FIELDS + body_bytes
    return STEP_HEADER.pack(size, STEP_CODE, slot, character.encode(), flags)


def result_of(reply: bytes) -> Any:
    return pickle.loads(memoryview(reply)[HEADER.size :])


@dataclass(frozen=True)
class Rules:
    """How a worker steps its envs."""

    autoreset_mode: AutoresetMode
    frame_skip: int
    max_pool: bool
    env_index_offset: int
    report_starts: bool
    reset_ahead: bool


class Description(NamedTuple):
    """The reply to GET_SPACES. Equal spaces are one object, so they are pickled once."""

    observation_spaces: list[Space[Any]]
    action_spaces: list[Space[Any]]
    reward_shape: tuple[int, ...]
    metadata: dict[str, Any]
    render_mode: str | None
    name: str
    extra_names: list[str]


class Report(NamedTuple):
    """What a reset or step left unsaid in shared memory. It travels as a plain tuple."""

    infos: Any
    """An `InfoPack`, or None."""
    ends: list[tuple[Any, ...]]
    """Per finished episode: env, terminated, truncated, return, length, extras, and in same-step
    mode the pair (final observation, final info)."""
    starts: list[tuple[Any, ...]]
    """Per new episode: env, episode number, seed, and the state of its generator."""
    piped: tuple[list[int], dict[int, Any], Any] | None
    """What is not in shared memory: the envs, their rows of such observation leaves by the leaf's
    number, and their rewards or None."""
    seconds: float
    """How long the steps took."""


Attribute = tuple[str, Any, bool]
"""A `set_attr`: the name, the value, and whether it goes on the outermost wrapper regardless."""


@dataclass
class History:
    """An episode so far: how it began, what was done since, and where that led."""

    seed: int | None
    generator: Any
    options: Any
    events: list[Any] = field(default_factory=list)
    """In order: an `Attribute` tuple, or a list with a run of actions for each action leaf."""
    replayable: bool = True
    finished: bool = False
    observation: list[Any] = field(default_factory=list)
    total: Any = 0.0
    length: int = 0


@dataclass
class EnvRecord:
    """All that a new worker needs to take over an env."""

    env_id: int
    root_seed: int | None = None
    """Set when every episode's seed is derived from it."""
    next_episode: int = 0
    task: Any = None
    attributes: list[Attribute] = field(default_factory=list)
    """The latest of each name from before `history` began."""
    history: History | None = None
