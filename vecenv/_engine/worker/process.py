"""The life of a worker process."""

import faulthandler
import mmap
import os
import random
import select
import signal
import sys
import traceback
from typing import Any, NamedTuple

import numpy as np

from vecenv._base import system
from vecenv._engine.protocol.failures import pack_error
from vecenv._engine.protocol.messages import FAILED, HEADER, READ_BYTES, dumps, frame, take_message
from vecenv._engine.protocol.status import BEAT, PAGE_BYTES, STACK_AT, status_of
from vecenv._engine.protocol.waiting import Waiter, reader_of
from vecenv._engine.worker.server import Server

STACK_SIGNAL = signal.SIGUSR2
"""Makes a worker write its stack to its status page, even while an env holds the GIL."""


class Descriptors(NamedTuple):
    commands: int
    replies: int
    lifeline: int
    status: int
    memory: int | None


def run(descriptors: Descriptors, core: int | None, spin: bool, inherited: Any = None) -> None:
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    system.die_with_parent(descriptors.lifeline)
    if core is not None:
        system.pin_to(core)  # Before any env is built, so that their children inherit the core.
    for descriptor in descriptors:
        if descriptor is not None:
            os.set_inheritable(descriptor, False)
    os.lseek(descriptors.status, STACK_AT, os.SEEK_SET)
    faulthandler.enable(descriptors.status)
    faulthandler.register(STACK_SIGNAL, descriptors.status)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # To its terminal, this is a background job.
    # A fork would otherwise repeat its parent's draws.
    np.random.seed()
    random.seed()

    status = status_of(mmap.mmap(descriptors.status, PAGE_BYTES))
    server = Server(status, descriptors.memory, inherited, own_process=True)
    try:
        _serve(server, descriptors.commands, descriptors.replies, Waiter(spin))
    except SystemExit as request:
        # Leave as a crash would, with a stack, and without waiting for the envs' threads.
        os.write(descriptors.status, traceback.format_exc().encode())
        sys.stdout.flush()
        sys.stderr.flush()
        code = request.code
        os._exit(code & 0xFF if isinstance(code, int) else int(code is not None))


def _serve(server: Server, commands: int, replies: int, waiter: Waiter) -> None:
    poller = select.poll()
    poller.register(commands, select.POLLIN)
    poll, read, answer, spin = poller.poll, reader_of(commands), server.answer, waiter.spin
    inbox = bytearray()
    while not server.closed:
        message = take_message(inbox) if inbox else None
        try:
            if message is None:
                while server.unprepared and not poll(0):
                    system.yield_core()  # The parent may share this core, and has a reply to read.
                    server.group.prepare_one_reset()
                message = spin(read, READ_BYTES)
                if not message:
                    poll(None)
                    message = os.read(commands, READ_BYTES)
                    if not message:
                        system.kill_group(os.getpid())
                size = len(message) - HEADER.size
                if inbox or size < 0 or HEADER.unpack_from(message)[0] != size:
                    inbox += message
                    continue
            reply = answer(message)
        except SystemExit:
            raise
        except BaseException as error:
            position = server.status[BEAT]
            env_id = server.explain(error)
            server.recover()
            reply = frame(FAILED, dumps((env_id, position, pack_error(error))))
        try:
            sent = os.write(replies, reply)
            while sent < len(reply):
                sent += os.write(replies, memoryview(reply)[sent:])
        except BrokenPipeError:
            system.kill_group(os.getpid())
