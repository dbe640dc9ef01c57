"""Text files that people edit."""

import codecs


def decode(data: bytes) -> str:
    """Windows editors and spreadsheets save as UTF-16 or cp1252 too."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
