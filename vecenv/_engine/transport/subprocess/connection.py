"""A worker's connection to its parent, by two pipes."""

import io
import os
import threading

from vecenv._base import system
from vecenv._data.messages import HEADER, READ_BYTES, take_message
from vecenv._engine.transport.subprocess.waiting import Waiter
from vecenv._engine.worker.server import Server


class Connection:
    """Commands come out in the order in which they were sent. It ends the worker if orphaned."""

    def __init__(self, commands: int, replies: int, spin: bool, bell: int | None = None) -> None:
        os.set_blocking(commands, False)
        self._read = io.FileIO(commands, closefd=False).read  # It gives None if nothing is there.
        self._inbox = bytearray()
        self._replies = replies
        self._block = system.sleeper(commands, bell)
        self._waiter = Waiter(spin)
        self._writing = threading.RLock()

    def serve(self, server: Server) -> None:
        """Wait for commands and answer them. It may return at any time, and does before it would
        wait while the server has resets to prepare.
        """
        message = (self._inbox and self.take()) or self._waiter.wait(self.take, self._take_asleep)
        if reply := message and server.answer(message):
            self.send(reply)

    def answer_next(self, server: Server) -> bool:
        """False if no command has arrived."""
        if reply := (message := self.take()) and server.answer(message):
            self.send(reply)
        return bool(message)

    def take(self) -> bytes | None:
        """The next command, if all of it has arrived."""
        inbox = self._inbox
        if inbox and (message := take_message(inbox)):
            return message
        data = self._read(READ_BYTES)
        if not data:
            if data is not None:
                system.kill_group(os.getpgrp())
            return None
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
        self._write(reply)

    def send_failure(self, reply: bytes) -> None:
        self._write(reply)

    def send_aside(self, message: bytes) -> None:
        """Send what is no reply, from any thread. The parent reads it before the next reply."""
        self._write(message)

    def _take_asleep(self) -> bytes | None:
        self._block()
        return self.take()

    def _write(self, message: bytes) -> None:
        try:
            with self._writing:
                sent = os.write(self._replies, message)
                while sent < len(message):
                    sent += os.write(self._replies, memoryview(message)[sent:])
        except BrokenPipeError:
            system.kill_group(os.getpgrp())
