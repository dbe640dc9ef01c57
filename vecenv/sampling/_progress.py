"""The samplers' progress bar."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any


def progress_bar(show: bool, total: int | None, unit: str) -> AbstractContextManager[Any]:
    """A tqdm bar, or None: even a disabled one takes a lock and starts a thread."""
    if not show:
        return nullcontext()
    from tqdm.auto import tqdm

    return tqdm(total=total, unit=unit)
