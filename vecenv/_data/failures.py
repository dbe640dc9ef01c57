"""Carrying an env's exception to the parent, as its own type and with its traceback."""

import pickle
import traceback
from typing import Any, NamedTuple

from vecenv._base.errors import VecEnvError, ignoring
from vecenv._data.pickling import dumps_with_code


class RemoteTraceback(Exception):
    """The cause of a re-raised exception: its traceback in the worker."""


class PackedError(NamedTuple):
    candidates: list[bytes]
    """Pickles that may rebuild the exception, the most faithful first."""
    summary: str
    notes: list[str]
    trace: str

    def unpack(self) -> BaseException:
        error: BaseException = VecEnvError(self.summary)
        for candidate in self.candidates:
            with ignoring(Exception):
                error = pickle.loads(candidate)
                break
        error.__notes__ = self.notes
        error.__cause__ = RemoteTraceback(f"\n{self.trace}") if self.trace else None
        return error


def pack_error(error: BaseException) -> PackedError:
    notes = list(getattr(error, "__notes__", ()))
    state = {name: value for name, value in vars(error).items() if _pickles(value)}
    arguments = tuple(value if _pickles(value) else repr(value) for value in error.args)
    candidates = []
    for form in (error, _WithoutInit(type(error), arguments, state)):
        with ignoring(Exception):
            pickled = dumps_with_code(form)
            # Pickle calls __init__ with `args`, which garbles a message that __init__ formats.
            if form is not error or str(pickle.loads(pickled)) == str(error):
                candidates.append(pickled)
    trace = "".join(traceback.format_exception(error)).rstrip()
    return PackedError(candidates, f"{type(error).__name__}: {error}", notes, trace)


def _pickles(value: Any) -> bool:
    try:
        dumps_with_code(value)
    except Exception:
        return False
    return True


class _WithoutInit:
    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self.parts


def _rebuild(kind: type[BaseException], arguments: Any, state: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = arguments
    vars(error).update(state)
    return error
