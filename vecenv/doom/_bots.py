"""The user's list of bots, in a form that the engine can read."""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path

import vizdoom

from vecenv._base.text import decode

BOTS_FILE = "bots.cfg"
_COMMENT_OR_WORD = re.compile(
    r'(?://|;)[^\n]*|/\*.*?(?:\*/|\Z)|("(?:\\"|[^"])*"|[{}|=]|(?:(?!//|/\*)[^\0- {}|=;"])+)',
    re.DOTALL,
)
_ENGINE_COMPLAINT = re.compile(rf'Script error, "(?:\./)?{BOTS_FILE}" line (\d+):\s*(.*)')
_MOST_BYTES_OF_A_BOT = 440  # The engine adds some settings, and has room for 512.
_ADVICE = (
    'Write each bot like { name "Ada L" aiming 50 }, with whole numbers for its skills and // '
    "before a comment, and save the file as UTF-8."
)


@contextlib.contextmanager
def bots_copied(path: Path, folder: Path) -> Iterator[None]:
    """Surround the start of an engine in `folder`, which is when it reads its bots."""
    text = io.StringIO(decode(path.read_bytes()), newline=None).read().replace("\xa0", " ")
    _check(text, path)
    (folder / BOTS_FILE).write_text(text, "utf-8")
    try:
        yield
    except vizdoom.ViZDoomErrorException as error:
        if complaint := _ENGINE_COMPLAINT.search(str(error)):
            raise _refusal(path, int(complaint[1]), complaint[2].rstrip(".")) from error
        raise


def _check(text: str, path: Path) -> None:
    """Refuse what the engine would not complain of, but misread or crash on."""
    starts = []
    words: list[str] = []
    for found in _COMMENT_OR_WORD.finditer(text):
        if found[1] == "{":
            starts.append(text.count("\n", 0, found.start()) + 1)
            words = []
        elif found[1] == "}" and starts:
            if fault := _fault_of_bot(words):
                raise _refusal(path, starts[-1], f"This bot {fault}")
        elif found[1]:
            words.append(found[1].strip('"'))
    if not starts:
        raise ValueError(f"{path} lists no bots. {_ADVICE} Or remove it to play ViZDoom's own.")


def _fault_of_bot(words: list[str]) -> str | None:
    if "=" in words:
        return "has an = sign"
    if "name" not in map(str.lower, words[::2]):
        return "has no name"
    if len(words) % 2:
        return "has a setting with no value, or a value with spaces and no quotes"
    if len(" ".join(words).encode()) > _MOST_BYTES_OF_A_BOT:
        return f"has over {_MOST_BYTES_OF_A_BOT} bytes of settings"
    return None


def _refusal(path: Path, line: int, reason: str) -> ValueError:
    return ValueError(
        f"{path}, line {line}: ViZDoom cannot use this list of bots. {reason}. {_ADVICE}"
    )
