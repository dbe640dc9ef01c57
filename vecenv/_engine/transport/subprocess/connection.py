"""A worker's connection to its parent: two pipes, and the board if there is one."""

import functools
import io
import os
import threading

from vecenv._base import system
from vecenv._data.messages import HEADER, READ_BYTES, take_message
from vecenv._engine.transport.subprocess.board import BOX_BYTES, BoardFiles, WorkerBoard
from vecenv._engine.transport.subprocess.waiting import Waiter


class Connection:
    """Commands come out in the order in which they were sent. It ends the worker if orphaned."""

    def __init__(
        self, commands: int, replies: int, board: BoardFiles | None, worker: int, spin: bool
    ) -> None:
        os.set_blocking(commands, False)
        self._read = io.FileIO(commands, closefd=False).read  # It gives None if nothing is there.
        self._inbox = bytearray()
        self._replies = replies
        self._board = WorkerBoard(board, worker) if board else None
        self._sleep = system.sleeper(commands, board.workers_bell if board else None)
        if self._board:
            self._sleep = functools.partial(self._board.sleep, self._sleep)
        self._waiter = Waiter(spin)
        self._writing = threading.RLock()
        self._owes_board = self._pipe_first = False

    def receive(self) -> bytes:
        """Wait for the next command."""
        message = (self._inbox and self.take()) or self._waiter.spin(self._poll)
        while not message:
            self._sleep()
            self._waiter.note_woken()
            message = self.take()
        return message

    def _poll(self) -> bytes | None:
        """`take`, but it may miss a command that only sleeping finds."""
        board = self._board
        if board and (message := board.command()):
            self._owes_board = True
            return message
        return self.take() if not board or self._inbox or board.take_mail() else None

    def take(self) -> bytes | None:
        """The next command, if all of it has arrived."""
        board, inbox = self._board, self._inbox
        if board and (message := board.command()):
            self._owes_board = True
            return message
        if inbox and (message := take_message(inbox)):
            return message
        data = self._read(READ_BYTES)
        if not data:
            if data is not None:
                system.kill_group(os.getpgrp())
            return None
        # A step is posted only while the pipe is empty, so one that shows now came first.
        if board and board.command():
            inbox += data
            return self.take()
        size = len(data) - HEADER.size
        if not inbox and size >= 0 and HEADER.unpack_from(data)[0] == size:
            return data
        inbox += data
        return take_message(inbox)

    def stop_spinning(self) -> None:
        self._waiter = Waiter(False)

    def drop_commands(self) -> None:
        """Those for an earlier worker, which may have left one half read."""
        self._inbox.clear()
        while self._read(READ_BYTES):
            pass

    def send(self, reply: bytes) -> None:
        if self._owes_board and self._board:
            self._owes_board = False
            if len(reply) <= BOX_BYTES and not self._pipe_first:
                self._board.answer(reply)
                return
            self._pipe_first = False
            self._board.answer(None)
        self._write(reply)

    def send_failure(self, reply: bytes) -> None:
        """An env can fail between commands, so the next step must make the parent read on."""
        self._pipe_first = True
        self.send(reply)

    def send_aside(self, message: bytes) -> None:
        """Send what is no reply, from any thread. The parent reads it before the next reply."""
        self._write(message)
        self._pipe_first = True

    def _write(self, message: bytes) -> None:
        try:
            with self._writing:
                sent = os.write(self._replies, message)
                while sent < len(message):
                    sent += os.write(self._replies, memoryview(message)[sent:])
        except BrokenPipeError:
            system.kill_group(os.getpgrp())
