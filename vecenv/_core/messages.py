"""Commands, and the framing of messages. docs/architecture.md describes the conversation."""

import enum
import pickle
import struct
from typing import Any

from vecenv._core.pickling import dumps_with_code


class Command(enum.IntEnum):
    """A worker answers commands in order, and each reply repeats its command's code."""

    BUILD = enum.auto()
    ATTACH = enum.auto()
    RESET = enum.auto()
    STEP = enum.auto()
    """The one exception: an env that steps alone, on its thread, answers when it is done."""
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

STEP_TAG = struct.Struct("<IBi")
"""A step and its reply go on with the id of the env that steps alone, or with `TOGETHER`."""
TOGETHER = -1
PLAIN_STEP_REPLY = STEP_TAG.pack(STEP_TAG.size - HEADER.size, Command.STEP, TOGETHER)
"""The columns say it all."""
CODE_AT = HEADER.size - 1
TAG = slice(CODE_AT, STEP_TAG.size)
STEP_CODE = int(Command.STEP)
"""For the hot path, where looking up an enum member is slow."""
READ_BYTES = 1 << 16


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


def step_frame(alone: int, body: bytes) -> bytes:
    return STEP_TAG.pack(STEP_TAG.size - HEADER.size + len(body), STEP_CODE, alone) + body


def alone_in(message: bytes) -> int:
    """The env that steps alone in this command or reply, or `TOGETHER`."""
    return STEP_TAG.unpack_from(message)[2] if message[CODE_AT] == STEP_CODE else TOGETHER


def result_of(reply: bytes) -> Any:
    return pickle.loads(memoryview(reply)[HEADER.size :])
