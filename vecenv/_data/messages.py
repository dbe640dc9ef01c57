"""Commands, and the framing of messages. docs/architecture.md describes the conversation."""

import enum
import pickle
import struct
from typing import Any

from vecenv._data.pickling import dumps_with_code


class Command(enum.IntEnum):
    """A worker answers commands in order, and each reply repeats its command's code."""

    BUILD = enum.auto()
    ATTACH = enum.auto()
    RESET = enum.auto()
    STEP = enum.auto()
    STEP_NESTED = enum.auto()
    STEP_ALONE = enum.auto()
    """The one exception: an env on a thread answers when it is done. Both begin with its id."""
    POLICY = enum.auto()
    WEIGHTS = enum.auto()
    ROLLOUT = enum.auto()
    CALL = enum.auto()
    RESTORE = enum.auto()
    GET_STATE = enum.auto()
    TRY = enum.auto()
    CHECK = enum.auto()
    WHY_NO_REPLAY = enum.auto()
    FREEZE = enum.auto()
    CATCH_UP = enum.auto()
    PROFILE = enum.auto()
    LOCATE = enum.auto()
    ECHO = enum.auto()
    CLOSE = enum.auto()


FAILED = 0
"""The code of a reply that holds a `Failure`."""
LOG = 255
"""The code of a log record, which a worker sends at any time, and which answers nothing."""

HEADER = struct.Struct("<IB")
"""Every message starts with the size of its body, and its code."""

STEP_HEADER = struct.Struct("<IBBcB")
"""STEP adds a slot, a dtype character and flags. Raw actions follow, on an 8-byte boundary."""
LISTED = 1
"""A flag: only some envs step, and their ids follow the actions as C ints."""
FULL_BATCH = 2
"""A flag: the actions are those of all workers' envs."""
TIMED = 4
"""A flag: answer with a `Report` in any case."""
SECOND_SLOT = 8
"""Times a slot's number, among the flags: copy the observations there too."""

PLAIN_STEP_REPLY = HEADER.pack(0, Command.STEP)
"""Shared memory says it all."""
ENV_ID = struct.Struct("<i")
ALONE_HEADER_BYTES = HEADER.size + ENV_ID.size
CODE_AT = HEADER.size - 1
STEP_CODE = int(Command.STEP)
"""For the hot path, where looking up an enum member is slow."""
READ_BYTES = 1 << 16
_STEP_FIELDS = STEP_HEADER.size - HEADER.size


def frame(code: int, body: bytes) -> bytes:
    return HEADER.pack(len(body), code) + body


def command(code: Command, *arguments: Any) -> bytes:
    return frame(code, dumps_with_code(arguments))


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
