"""A worker's environment variables, and the thread counts that follow from them."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Mapping

# With these, a child that imports MPI would take itself for a rank, and hang.
_MPI_PREFIXES = ("OMPI_", "PMI_", "PMIX_")
_OPENMP, _OPENCV = "OMP_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"
_BLAS = {"openblas": "OPENBLAS_NUM_THREADS", "mkl": "MKL_NUM_THREADS", "blis": "BLIS_NUM_THREADS"}


def worker_environment(callers: Mapping[str, str], cores: int) -> dict[str, str]:
    """One thread for each library, or as many as the user asks for and the worker has `cores`."""

    def threads(name: str, default: str) -> str:
        asked = re.match(r"\s*([1-9]\d*)", callers.get(name, ""))
        return str(min(int(asked[1]), cores)) if asked else default

    openmp = threads(_OPENMP, "1")
    return {
        # Or each worker, and each run, would have the strings of a set in an order of its own.
        "PYTHONHASHSEED": "0",
        **{name: value for name, value in callers.items() if not name.startswith(_MPI_PREFIXES)},
        **{name: threads(name, openmp) for name in _BLAS.values()},
        _OPENMP: openmp,
        _OPENCV: threads(_OPENCV, "1"),
    }


def adopt_environment(environment: dict[str, str]) -> None:
    """For a process whose libraries are loaded already, and have read other variables."""
    import threadpoolctl

    _replace(environment)
    for library in threadpoolctl.ThreadpoolController().lib_controllers:
        library.set_num_threads(int(environment[_BLAS.get(library.internal_api, _OPENMP)]))
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(int(environment[_OPENMP]))
    if "cv2" in sys.modules and environment[_OPENCV] == "1":
        sys.modules["cv2"].setNumThreads(0)  # Not 1, which hangs after a fork.


@contextlib.contextmanager
def swapped_environment(environment: dict[str, str]) -> Iterator[None]:
    earlier = dict(os.environ)
    try:
        _replace(environment)
        yield
    finally:
        _replace(earlier)


def _replace(environment: dict[str, str]) -> None:
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)
