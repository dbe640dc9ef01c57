"""The board: shared memory that carries a lock-step round, at next to no cost for each worker.

The parent posts the commands, flips the turn and rings one bell for all. A worker leaves its reply,
and then sets its mark to the turn. The turn and each mark have one writer, and say who may touch
the rest, so nothing is locked.
"""

import mmap
import os
import select
from collections.abc import Iterable
from typing import NamedTuple

from vecenv._base import system
from vecenv._engine.protocol.messages import FAILED, HEADER, PLAIN_STEP_REPLY, frame

BOX_BYTES = 1 << 18
"""The largest message. Only pages that are written take memory."""
BY_PIPE = frame(FAILED, b"")
"""In place of a reply, it says that the reply comes down the pipe."""

# A cache line of flags for the parent and for each worker. Then a box for all, and one for each.
_LINE = 64
_TURN, _SAME_FOR_ALL, _PARENT_ASLEEP = range(3)
_MARK, _HAS_NEWS = range(2)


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
        self._news = slice(_LINE + _HAS_NEWS, lines_end, _LINE)

    def _all_answered(self) -> bool:
        return self._page[_TURN] ^ 1 not in self._page[self._marks]

    def _message_in(self, box: int) -> bytes:
        return self._page[box : box + HEADER.size + HEADER.unpack_from(self._page, box)[0]]


class Board(_Side):
    """The parent's side."""

    def __init__(self, workers: int) -> None:
        memory = system.nameless_file()
        os.ftruncate(memory, (1 + workers) * (_LINE + BOX_BYTES))
        super().__init__(BoardFiles(memory, system.new_bell(), system.new_bell()))
        self._plain_replies = [PLAIN_STEP_REPLY] * workers

    def post(self, commands: list[bytes]) -> bool:
        """Start a round, once the last one is answered. False if a command does not fit."""
        page, first = self._page, commands[0]
        same = page[_SAME_FOR_ALL] = commands.count(first) == len(commands)
        if same and len(first) <= BOX_BYTES:
            page[self._common_box : self._common_box + len(first)] = first
        elif max(map(len, commands)) <= BOX_BYTES:
            for box, command in zip(self._boxes, commands, strict=True):
                page[box : box + len(command)] = command
        else:
            return False
        page[_TURN] ^= 1
        system.ring(self.files.workers_bell)
        return True

    def replies(self) -> list[bytes] | None:
        """Every worker's reply, if all have answered."""
        if not self._all_answered():
            return None
        news = self._page[self._news]
        if True not in news:
            return self._plain_replies
        return [
            self._message_in(box) if has_news else PLAIN_STEP_REPLY
            for box, has_news in zip(self._boxes, news, strict=True)
        ]

    def reply_of(self, worker: int) -> bytes | None:
        page, line = self._page, _LINE * (1 + worker)
        if page[line + _MARK] != page[_TURN]:
            return None
        return self._message_in(self._boxes[worker]) if page[line + _HAS_NEWS] else PLAIN_STEP_REPLY

    def sleep(self, milliseconds: float, pipes: Iterable[int] = ()) -> None:
        """Block until all have answered, or one of `pipes` is readable."""
        poller = select.poll()
        for descriptor in (self.files.parents_bell, *pipes):
            poller.register(descriptor, select.POLLIN)
        self._page[_PARENT_ASLEEP] = True
        system.silence(self.files.parents_bell)
        system.fence()  # Either the last worker sees the flag, or we see its mark.
        if not self._all_answered():
            poller.poll(milliseconds)
        self._page[_PARENT_ASLEEP] = False

    def close(self) -> None:
        self._page.close()
        for descriptor in self.files:
            os.close(descriptor)


class Seat(_Side):
    """A worker's side. A new worker sits out the current round, whose command it gets by pipe."""

    def __init__(self, files: BoardFiles, worker: int) -> None:
        super().__init__(files)
        line = _LINE * (1 + worker)
        self._mark, self._has_news, self._box = line + _MARK, line + _HAS_NEWS, self._boxes[worker]
        self._page[self._mark] = self._page[_TURN]

    def command(self) -> bytes | None:
        """The command that waits for an answer, if there is one."""
        page = self._page
        if page[self._mark] == page[_TURN]:
            return None
        return self._message_in(self._common_box if page[_SAME_FOR_ALL] else self._box)

    def answer(self, reply: bytes) -> None:
        page = self._page
        has_news = page[self._has_news] = reply is not PLAIN_STEP_REPLY
        if has_news:
            page[self._box : self._box + len(reply)] = reply
        page[self._mark] = page[_TURN]
        system.fence()
        if page[_PARENT_ASLEEP] and self._all_answered():
            system.ring(self.files.parents_bell)
