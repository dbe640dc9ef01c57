"""The board: shared memory that carries a step of all envs, at next to no cost for each worker.

The parent posts the commands, flips the parity bit and rings one bell for any sleepers. A worker
leaves its reply, and then sets its mark to the parity. Each of these bits has one writer at a time,
and they say who may touch the rest, so nothing is locked.
"""

import io
import mmap
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from vecenv._base import system
from vecenv._data.messages import HEADER, PLAIN_STEP_REPLY

BOX_BYTES = 1 << 18
"""The largest message. Only pages that are written take memory."""

# A cache line of flags for the parent and for each worker. Then a box for all, and one for each.
_LINE = 64
_PARITY, _SAME_FOR_ALL, _PARENT_ASLEEP = range(3)
_MARK, _REPLY_KIND, _ASLEEP, _MAIL = range(4)
_PLAIN, _IN_BOX, _BY_PIPE = range(3)


class BoardFiles(NamedTuple):
    memory: int
    workers_bell: int
    parents_bell: int


class _Side:
    def __init__(self, files: BoardFiles) -> None:
        self.files = files
        self._page = mmap.mmap(files.memory, 0)
        size = len(self._page)
        self._common_box = lines_end = size // (_LINE + BOX_BYTES) * _LINE
        self._boxes = range(lines_end + BOX_BYTES, size, BOX_BYTES)
        self._marks = slice(_LINE + _MARK, lines_end, _LINE)
        self._kinds = slice(_LINE + _REPLY_KIND, lines_end, _LINE)
        self._sleepers = slice(_LINE + _ASLEEP, lines_end, _LINE)

    def all_answered(self) -> bool:
        return self._page[_PARITY] ^ 1 not in self._page[self._marks]

    def _message_in(self, box: int) -> bytes:
        return self._page[box : box + HEADER.size + HEADER.unpack_from(self._page, box)[0]]


class ParentBoard(_Side):
    def __init__(self, workers: int) -> None:
        memory = system.nameless_file()
        os.ftruncate(memory, (1 + workers) * (_LINE + BOX_BYTES))
        super().__init__(BoardFiles(memory, system.new_bell(), system.new_bell()))
        self._owned = [io.FileIO(descriptor) for descriptor in self.files]
        self._plain_replies = [PLAIN_STEP_REPLY] * workers
        self._all_plain = bytes([_PLAIN] * workers)

    def post(self, commands: list[bytes]) -> bool:
        """Start a step, once the last one is answered. False if a command does not fit."""
        page, first = self._page, commands[0]
        same = page[_SAME_FOR_ALL] = commands.count(first) == len(commands)
        if same and len(first) <= BOX_BYTES:
            page[self._common_box : self._common_box + len(first)] = first
        elif max(map(len, commands)) <= BOX_BYTES:
            for box, command in zip(self._boxes, commands, strict=True):
                page[box : box + len(command)] = command
        else:
            return False
        page[_PARITY] ^= 1
        system.fence()  # Either a worker sees the step, or we see that it sleeps.
        if 1 in page[self._sleepers]:
            system.ring(self.files.workers_bell)
        return True

    def replies(self) -> list[bytes] | None:
        """Each worker's reply, which is empty if it comes by pipe. None until all have answered."""
        page = self._page
        if page[_PARITY] ^ 1 in page[self._marks]:
            return None
        if (kinds := page[self._kinds]) == self._all_plain:
            return self._plain_replies
        replies = self._plain_replies.copy()
        for worker, kind in enumerate(kinds):
            if kind != _PLAIN:
                replies[worker] = self._message_in(self._boxes[worker]) if kind == _IN_BOX else b""
        return replies

    def note_mail(self, worker: int) -> None:
        """Its pipe has been written to. A worker that polls sees that with no system call."""
        self._page[_LINE * (1 + worker) + _MAIL] = True

    def has_answered(self, worker: int) -> bool:
        line = _LINE * (1 + worker)
        kind, mark = self._page[line + _REPLY_KIND], self._page[line + _MARK]
        return mark == self._page[_PARITY] and kind != _BY_PIPE

    def excuse(self, worker: int) -> None:
        """Answer for a worker that has ended. Its successor gets the command by pipe."""
        line = _LINE * (1 + worker)
        self._page[line + _REPLY_KIND], self._page[line + _MARK] = _BY_PIPE, self._page[_PARITY]

    def sleep(self, poll: Callable[[float], list[Any]], milliseconds: float) -> list[Any]:
        """Unless all have answered, call `poll`. The last one to answer rings `parents_bell`."""
        self._page[_PARENT_ASLEEP] = True
        system.fence()  # Either the last worker sees the flag, or we see its mark.
        ready = [] if self.all_answered() else poll(milliseconds)
        self._page[_PARENT_ASLEEP] = False
        if ready:
            system.silence(self.files.parents_bell)
        return ready

    def close(self) -> None:
        self._page.close()
        for file in self._owned:
            file.close()


class WorkerBoard(_Side):
    def __init__(self, files: BoardFiles, worker: int) -> None:
        super().__init__(files)
        line = _LINE * (1 + worker)
        self._mark, self._kind, self._box = line + _MARK, line + _REPLY_KIND, self._boxes[worker]
        self._asleep, self._mail = line + _ASLEEP, line + _MAIL

    def command(self) -> bytes | None:
        """The command that waits for an answer, if there is one."""
        page = self._page
        if page[self._mark] == page[_PARITY]:
            return None
        return self._message_in(self._common_box if page[_SAME_FOR_ALL] else self._box)

    def take_mail(self) -> bool:
        """Whether the pipe has been written to since the last call."""
        if not self._page[self._mail]:
            return False
        self._page[self._mail] = False
        system.fence()
        return True

    def sleep(self, block: Callable[[], object]) -> None:
        """Unless a command waits, call `block`. The parent rings `workers_bell` for the next."""
        page = self._page
        page[self._asleep] = True
        system.fence()
        if page[self._mark] == page[_PARITY]:
            block()
        page[self._asleep] = False

    def answer(self, reply: bytes | None) -> None:
        """None says that the reply comes by pipe."""
        page = self._page
        if reply is PLAIN_STEP_REPLY:
            page[self._kind] = _PLAIN
        elif reply is None:
            page[self._kind] = _BY_PIPE
        else:
            page[self._kind], page[self._box : self._box + len(reply)] = _IN_BOX, reply
        page[self._mark] = page[_PARITY]
        system.fence()
        if page[_PARENT_ASLEEP] and self.all_answered():
            system.ring(self.files.parents_bell)
