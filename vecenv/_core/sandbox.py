"""Keeping a process from reaching outside itself, with Linux's seccomp. It holds for C code too."""

import ctypes
import enum
import errno
import os
import signal
import struct
import sys
from typing import Any

REACHED_OUTSIDE = signal.SIGSYS
"""The exit code of a process that has tried."""
STATELESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")

_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
"""Each one's column in the tables of system calls, and the kernel's name for it."""
_NETWORK = {"socket": (41, 198), "io_uring_setup": (425, 425)}
_PROCESSES = {
    "execve": (59, 221),
    "execveat": (322, 281),
    "fork": (57, None),
    "vfork": (58, None),
    "kill": (62, 129),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "mq_open": (240, 180),
}
_FILES = {
    "creat": (85, None),
    "openat2": (437, 437),
    "truncate": (76, 45),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "rmdir": (84, None),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "link": (86, None),
    "linkat": (265, 37),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "chmod": (90, None),
    "fchmodat": (268, 53),
}
_OPENS = {(2, None): 1, (257, 56): 2}
"""`open` and `openat`, each with the position of its flags."""
_CLONE, _CLONE3, _CLONE_THREAD = (56, 220), 435, 0x10000
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER_AT, _MACHINE_AT, _ARGUMENTS_AT = 0, 4, 16
_ALLOW, _TRAP, _FAIL = 0x7FFF0000, 0x00030000, 0x00050000
_SET_SECCOMP, _SET_NO_NEW_PRIVILEGES, _WITH_A_FILTER = 22, 38, 2

_Instruction = tuple[int, int, int, int]
"""An operation, how many to skip if its test holds and if not, and its operand."""


class Reach(enum.Flag):
    """The ways out of a process."""

    NOTHING = 0
    FILES = enum.auto()
    NETWORK = enum.auto()
    PROCESSES = enum.auto()
    ANY = FILES | NETWORK | PROCESSES


def keep_inside(fatal: Reach) -> None:
    """From now on this process can read files, but not write one, connect or start a process.

    A `fatal` attempt ends it with `REACHED_OUTSIDE`, and any other fails as not permitted.

    Raises:
        OSError: This system has no such filter.
    """
    if sys.platform != "linux" or os.uname().machine not in _MACHINES:
        raise OSError("seccomp is not known here")
    instructions = _filter(fatal)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *x) for x in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    libc, zero = ctypes.CDLL(None, use_errno=True), ctypes.c_ulong(0)
    libc.signal(REACHED_OUTSIDE, libc._exit)  # A handler is given the signal's number.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [REACHED_OUTSIDE])
    if libc.prctl(_SET_NO_NEW_PRIVILEGES, ctypes.c_ulong(1), zero, zero, zero) or libc.prctl(
        _SET_SECCOMP, ctypes.c_ulong(_WITH_A_FILTER), program, zero, zero
    ):
        raise OSError(ctypes.get_errno(), "seccomp is refused")


def _filter(fatal: Reach) -> list[_Instruction]:
    column, machine = _MACHINES[os.uname().machine]

    def refusal(reach: Reach) -> int:
        return _TRAP if reach in fatal else _FAIL | errno.EACCES

    def answer(number: int | None, result: int) -> list[_Instruction]:
        return [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, result)] if number else []

    def by_flags(
        number: int | None, at: int, bits: int, if_set: int, if_not: int
    ) -> list[_Instruction]:
        test = [(_LOAD, 0, 0, _ARGUMENTS_AT + 8 * at), (_IF_ANY_BIT, 0, 1, bits)]
        results = [(_RETURN, 0, 0, if_set), (_RETURN, 0, 0, if_not)]
        return [(_IF_EQUAL, 0, 4, number), *test, *results] if number else []

    program = [(_LOAD, 0, 0, _MACHINE_AT), (_IF_EQUAL, 1, 0, machine), (_RETURN, 0, 0, _TRAP)]
    program.append((_LOAD, 0, 0, _NUMBER_AT))
    tables: Any = {Reach.FILES: _FILES, Reach.NETWORK: _NETWORK, Reach.PROCESSES: _PROCESSES}
    for reach, table in tables.items():
        for numbers in table.values():
            program += answer(numbers[column], refusal(reach))
    for numbers, flags_at in _OPENS.items():
        program += by_flags(numbers[column], flags_at, _WRITES, refusal(Reach.FILES), _ALLOW)
    # A thread may be started. The flags of clone3 cannot be seen, so libc is made to use clone.
    program += answer(_CLONE3, _FAIL | errno.ENOSYS)
    program += by_flags(_CLONE[column], 0, _CLONE_THREAD, _ALLOW, refusal(Reach.PROCESSES))
    return [*program, (_RETURN, 0, 0, _ALLOW)]
