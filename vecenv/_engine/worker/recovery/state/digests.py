"""Checksums of what a factory made, to tell later whether another one made the same."""

import zlib

import numpy as np

_CONTENT_AT = 32
_ORDERED = (1 << _CONTENT_AT) - 1
_HAS_CONTENT = 1 << 64


def digest(data: bytes, foreign: int) -> int:
    """The upper half ignores order. `foreign` is the fingerprint of what `data` leaves out."""
    counts = np.bincount(np.frombuffer(data, np.uint8), minlength=256).astype("<u4")
    content = zlib.crc32(counts.tobytes(), foreign & _ORDERED)
    return _HAS_CONTENT | content << _CONTENT_AT | zlib.crc32(data)


def differ_only_in_order(ours: int, theirs: int) -> bool:
    return ours != theirs and ours >> _CONTENT_AT == theirs >> _CONTENT_AT
