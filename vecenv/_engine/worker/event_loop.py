"""An event loop for an env's thread. By itself, asyncio makes one only for the main thread."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any


class _UnopenedLoop(asyncio.SelectorEventLoop):
    """It becomes a real loop on first use, as one takes three descriptors and few envs need it."""

    def __init__(self) -> None:
        pass

    def __getattribute__(self, name: str) -> Any:
        self.__class__ = asyncio.SelectorEventLoop  # type: ignore[assignment]
        asyncio.SelectorEventLoop.__init__(self)
        return getattr(self, name)

    def __del__(self) -> None:
        pass


@contextlib.contextmanager
def event_loop() -> Iterator[None]:
    loop = _UnopenedLoop()
    asyncio.set_event_loop(loop)
    try:
        yield
    finally:
        # An env may have closed it, or still run it on a thread of its own.
        if type(loop) is not _UnopenedLoop and not (loop.is_closed() or loop.is_running()):
            loop.close()
