"""The envs' open files, which a frozen copy lets go of and its successor opens again.

A fork shares each open file with the worker: its position, and any lock that is taken on it later.
"""

import fcntl
import os
from typing import NamedTuple


class OpenFile(NamedTuple):
    path: str
    stat: os.stat_result
    flags: int
    position: int
    descriptors: dict[int, bool]
    """All that share the position, and whether each is inheritable."""

    def let_go(self) -> None:
        self.replace_by(os.open(os.devnull, os.O_RDONLY))  # Nothing else may get the numbers.

    def is_unchanged(self) -> bool:
        """Whether `path` is still this file and, if the envs read it, has the same bytes."""
        try:
            return self._is(os.stat(self.path))
        except OSError:
            return False

    def reopen(self) -> None:
        opened = os.open(self.path, self.flags)
        if not self._is(os.fstat(opened)):
            os.close(opened)
            raise OSError(f"{self.path} has changed")
        os.lseek(opened, self.position, os.SEEK_SET)
        self.replace_by(opened)

    def _is(self, now: os.stat_result) -> bool:
        same_bytes = (now.st_size, now.st_ctime_ns) == (self.stat.st_size, self.stat.st_ctime_ns)
        return os.path.samestat(now, self.stat) and (same_bytes or is_write_only(self.flags))

    def replace_by(self, opened: int) -> None:
        for descriptor, inheritable in self.descriptors.items():
            os.dup2(opened, descriptor, inheritable)
        os.close(opened)


def open_files(descriptors: dict[int, os.stat_result]) -> list[OpenFile]:
    """What these descriptors of regular files stand for. Duplicates make one entry."""
    by_inode: dict[tuple[int, int], list[OpenFile]] = {}
    for descriptor, stat in descriptors.items():
        others = by_inode.setdefault((stat.st_dev, stat.st_ino), [])
        file = next((f for f in others if _are_duplicates(descriptor, min(f.descriptors))), None)
        if not file:
            position = os.lseek(descriptor, 0, os.SEEK_CUR)
            others.append(
                file := OpenFile(path_of(descriptor), stat, flags_of(descriptor), position, {})
            )
        file.descriptors[descriptor] = os.get_inheritable(descriptor)
    return [file for files in by_inode.values() for file in files]


def path_of(descriptor: int) -> str:
    return os.readlink(f"/proc/self/fd/{descriptor}")


def flags_of(descriptor: int) -> int:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL)


def is_write_only(flags: int) -> bool:
    return flags & os.O_ACCMODE == os.O_WRONLY


def _are_duplicates(first: int, second: int) -> bool:
    """Duplicates share their flags, and to a regular file this one means nothing."""
    blocking = os.get_blocking(first)
    if os.get_blocking(second) != blocking:
        return False
    os.set_blocking(first, not blocking)
    followed = os.get_blocking(second) != blocking
    os.set_blocking(first, blocking)
    return followed
