"""Text files that people edit."""


def decode(data: bytes) -> str:
    """Windows editors and spreadsheets save as UTF-16 or cp1252 too."""
    if data.isascii():  # Spares most Doom workers the time and memory of the import.
        return data.decode()
    from bs4 import UnicodeDammit

    # Latin-1 fits any bytes, so no guesser that happens to be installed gets a say.
    return UnicodeDammit(data, user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup or ""
