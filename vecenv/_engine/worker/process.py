"""The life of a worker process."""

import faulthandler
import gc
import mmap
import os
import random
import signal
import sys
import traceback
from typing import Any, NamedTuple

import numpy as np

from vecenv._base import system
from vecenv._engine.protocol.board import BoardFiles
from vecenv._engine.protocol.failures import pack_error
from vecenv._engine.protocol.messages import FAILED, dumps, frame
from vecenv._engine.protocol.status import BEAT, PAGE_BYTES, STACK_AT, status_of
from vecenv._engine.worker.link import Link
from vecenv._engine.worker.server import Server

STACK_SIGNAL = signal.SIGUSR2
"""Makes a worker write its stack to its status page, even while an env holds the GIL."""


class Descriptors(NamedTuple):
    commands: int
    replies: int
    lifeline: int
    status: int
    memory: int | None
    board: int | None = None
    workers_bell: int | None = None
    parents_bell: int | None = None


class Place(NamedTuple):
    worker: int
    core: int | None
    spin: bool


def run(descriptors: Descriptors, place: Place, inherited: Any = None) -> None:
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    system.die_with_parent(descriptors.lifeline)
    if place.core is not None:
        system.pin_to(place.core)  # Before any env is built, so that their children inherit it.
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
    # Imports live for ever. Unless they are set aside, every full collection walks them, the
    # last one most of all. In a fork this also leaves the parent's garbage to the parent.
    gc.freeze()

    status = status_of(mmap.mmap(descriptors.status, PAGE_BYTES))
    server = Server(status, descriptors.memory, inherited, own_process=True)
    board = None if descriptors.board is None else BoardFiles._make(descriptors[-3:])
    link = Link(descriptors.commands, descriptors.replies, board, place.worker, place.spin)
    try:
        _serve(server, link)
    except SystemExit as request:
        # Leave as a crash would, with a stack, and without waiting for the envs' threads.
        os.write(descriptors.status, traceback.format_exc().encode())
        sys.stdout.flush()
        sys.stderr.flush()
        code = request.code
        os._exit(code & 0xFF if isinstance(code, int) else int(code is not None))


def _serve(server: Server, link: Link) -> None:
    while not server.closed:
        try:
            message = None
            while server.unprepared and not (message := link.take()):
                system.yield_core()  # The parent may share this core, and has a reply to read.
                server.group.prepare_one_reset()
            reply = server.answer(message or link.receive())
        except SystemExit:
            raise
        except BaseException as error:
            position = server.status[BEAT]
            env_id = server.explain(error)
            server.recover()
            link.send_failure(frame(FAILED, dumps((env_id, position, pack_error(error)))))
        else:
            link.send(reply)
