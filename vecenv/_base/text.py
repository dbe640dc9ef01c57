"""Text files that people edit."""


def decode(data: bytes) -> str:
    """Windows editors and spreadsheets save as UTF-16 or cp1252 too."""
    from bs4 import UnicodeDammit  # Here, as every command of the CLI imports this module.

    # Latin-1 fits any bytes, so no guesser that happens to be installed gets a say.
    return UnicodeDammit(data, user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup or ""
