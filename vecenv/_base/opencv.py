"""Importing OpenCV."""

from types import ModuleType

_DESKTOP_LIBRARIES = ("libGL", "libglib", "libgthread", "libxcb", "libX11")


def load_cv2() -> ModuleType:
    """Import cv2, or say how to make it importable."""
    try:
        import cv2
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cv2":
            raise ModuleNotFoundError(
                "This part of vecenv needs OpenCV. Install it with: pip install opencv-python "
                "(on a server: pip install opencv-python-headless)",
                name="cv2",
            ) from None
        if any(library in str(error) for library in _DESKTOP_LIBRARIES):
            raise ImportError(
                f"OpenCV needs a desktop library that this system lacks ({error}). Either install "
                "it (Debian, Ubuntu: apt-get install libgl1 libglib2.0-0), or switch to the build "
                "without windows: pip uninstall -y opencv-python && "
                "pip install --force-reinstall --no-deps opencv-python-headless",
                name="cv2",
            ) from None
        raise
    return cv2
