"""How far an archive may expand. Saving and loading both ask here, so they cannot disagree."""

import io
import math
import re
import zipfile
from typing import IO

import numpy as np
from numpy.lib import format as npy

DOCUMENT = "content.json"
_MOST_BYTES = 256 << 30
_MOST_DOCUMENT_BYTES = 4 << 30
_MOST_RATIO = 1032  # The best that deflate can do.
# Parsed JSON takes many times its size. The level that we compress at reaches about 230.
_MOST_DOCUMENT_RATIO = 300
_MOST_DEPTH = 200
_MOST_DIGITS = 4300
_MOST_EMPTY_ITEMS = 1 << 31
_HEADER_ROOM = 1 << 14  # NumPy refuses headers of over 10,000 bytes.

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_BRACKETS_TO_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


def check_members(members: list[zipfile.ZipInfo], file_size: int) -> None:
    """Judge the sizes that a zip declares. The reader then takes no more than those."""
    if sum(member.compress_size for member in members) > file_size:
        raise ValueError("its members claim more bytes than the file has")
    if sum(member.file_size for member in members) > _MOST_BYTES:
        raise ValueError(f"it expands to more than {_MOST_BYTES >> 30} GiB")
    for member in members:
        name, size = member.filename, member.file_size
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} is compressed by another method than deflate")
        if name == DOCUMENT and size > _MOST_DOCUMENT_BYTES:
            raise ValueError(f"{name} expands to more than {_MOST_DOCUMENT_BYTES >> 30} GiB")
        ratio = _MOST_DOCUMENT_RATIO if name == DOCUMENT else _MOST_RATIO
        if size > ratio * member.compress_size:
            raise ValueError(f"{name} expands more than {ratio:,} times")


def check_document(text: bytes) -> None:
    """Judge JSON unparsed, since the parser's own limits are settings that programs change."""
    outline = _STRING.sub(b"", text)
    if b"0" * (_MOST_DIGITS + 1) in outline.translate(_DIGITS_TO_ZERO):
        raise ValueError(f"a number has more than {_MOST_DIGITS:,} digits")
    steps = np.frombuffer(outline.translate(_BRACKETS_TO_STEPS, _ALL_BUT_BRACKETS), np.int8)
    if steps.cumsum(dtype=np.int16).max(initial=0) > _MOST_DEPTH:
        raise ValueError(f"values are nested more than {_MOST_DEPTH} levels deep")


def check_shape(shape: tuple[int, ...], item_bytes: int) -> None:
    """An array without bytes could be of any length at no cost to the file."""
    empty = 0 in (*shape, item_bytes)
    if min(shape, default=0) < 0 or (empty and math.prod(filter(None, shape)) > _MOST_EMPTY_ITEMS):
        raise ValueError(f"an array has the absurd shape {shape}")


def check_array(member: IO[bytes], size: int) -> None:
    """Judge a .npy file's header, from which NumPy would allocate without a look at the data."""
    head = io.BytesIO(member.read(_HEADER_ROOM))
    # Version 3 is version 2 with field names in UTF-8, which changes no size.
    old = npy.read_magic(head) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(head)
    check_shape(shape, dtype.itemsize)
    if head.tell() + math.prod(shape) * dtype.itemsize != size:
        raise ValueError(f"an array of shape {shape} and dtype {dtype} has {size:,} bytes")
