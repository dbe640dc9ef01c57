"""Envs' log records, on their way to the handlers of the user's process.

Each logger that has handlers there gets one `_Forwarder` in the worker, so levels and propagation
work as they would at home.
"""

import contextlib
import logging
import os
import pickle
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from vecenv._core.errors import ignoring
from vecenv._core.messages import LOG, frame, result_of
from vecenv._core.pickling import dumps

SendLog = Callable[[bytes], None]


class _LoggerSetup(NamedTuple):
    level: int
    propagate: bool
    disabled: bool
    lowest_handled: int | None
    """The lowest level that any of its handlers takes."""


_UNTOUCHED = _LoggerSetup(logging.NOTSET, True, False, None)


class LogSetup(NamedTuple):
    loggers: dict[str, _LoggerSetup]
    disabled_up_to: int
    captures_warnings: bool

    @staticmethod
    def here() -> "LogSetup":
        setups = {}
        for logger in _loggers():
            lowest = min((handler.level for handler in _real_handlers(logger)), default=None)
            if logger.handlers and lowest is None:
                lowest = logging.CRITICAL + 1
            setup = _LoggerSetup(logger.level, logger.propagate, logger.disabled, lowest)
            if setup != _UNTOUCHED or logger is logging.root:
                setups[logger.name] = setup
        captures = getattr(warnings.showwarning, "__module__", None) == "logging"
        return LogSetup(setups, logging.root.manager.disable, captures)

    def adopt(self, send: SendLog) -> None:
        for name, setup in self.loggers.items():
            logger = logging.getLogger(name)
            logger.setLevel(setup.level)
            logger.propagate, logger.disabled = setup.propagate, setup.disabled
            if setup.lowest_handled is not None:  # In place of any that a fork has inherited.
                logger.handlers = [_Forwarder(logger, setup.lowest_handled, send)]
        logging.disable(self.disabled_up_to)
        logging.captureWarnings(self.captures_warnings)


class _Forwarder(logging.Handler):
    def __init__(self, logger: logging.Logger, level: int, send: SendLog) -> None:
        super().__init__(level)
        self._logger, self._send, self.pid = logger, send, os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if os.getpid() != self.pid:  # An env's own fork must keep off the worker's pipe.
                logging.StreamHandler().emit(record)
                return
            if record.exc_info and not record.exc_text:
                record.exc_text = logging.Formatter().formatException(record.exc_info)
            fields = vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}
            # A module that adds a handler when it is imported has done so in both processes.
            served = [_destination(h) for h in _real_handlers(self._logger) if h is not self]
            fields = {name: _portable(value) for name, value in fields.items()}
            self._send(frame(LOG, pickle.dumps((self._logger.name, served, fields))))
        except Exception:
            self.handleError(record)


def claim_logs() -> None:
    """This fork is the worker from now on."""
    for logger in _loggers():
        for handler in logger.handlers:
            if isinstance(handler, _Forwarder):
                handler.pid = os.getpid()


def deliver_log(message: bytes) -> None:
    """Give a worker's record to the handlers that its forwarder stands for."""
    name, served, fields = result_of(message)
    record = logging.makeLogRecord(fields)
    source = logging.getLogger(record.name)
    if source.isEnabledFor(record.levelno) and source.filter(record):
        for handler in list(logging.getLogger(name).handlers):
            if record.levelno >= handler.level and _destination(handler) not in served:
                handler.handle(record)


@contextlib.contextmanager
def logs_muted() -> Iterator[None]:
    earlier = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(earlier)


def _loggers() -> list[logging.Logger]:
    """All loggers, but for those with a class of their own, such as absl's, which their library
    must create.
    """
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(logger for logger in named if type(logger) is logging.Logger)]


def _real_handlers(logger: logging.Logger) -> list[logging.Handler]:
    return [handler for handler in logger.handlers if type(handler) is not logging.NullHandler]


def _destination(handler: logging.Handler) -> str:
    stream = getattr(getattr(handler, "stream", None), "name", None)
    return f"{type(handler).__name__} {getattr(handler, 'baseFilename', stream)}"


def _portable(value: Any) -> Any:
    if value is None or type(value) in (str, int, float):
        return value
    with ignoring(Exception):
        return _Pickled(dumps(value), repr(value))
    return repr(value)


class _Pickled(NamedTuple):
    """A value of `extra`. It arrives as itself, or as its text if it cannot be unpickled."""

    data: bytes
    text: str

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _unpickled, tuple(self)


def _unpickled(data: bytes, text: str) -> Any:
    with ignoring(Exception):
        return pickle.loads(data)
    return text
