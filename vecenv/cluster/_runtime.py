"""Finding the user's Ray, or starting one that keeps to this machine."""

import contextlib
import logging
import os
from collections.abc import Iterator
from unittest import mock

import ray
import ray._private.node
import ray._private.ray_constants

from vecenv._base import system

NO_TPU = {"TPU": 0.0}
"""On a TPU host, Ray would ask the cloud's metadata server for the chips' type."""

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this keeps Ray on 127.0.0.1 everywhere. Asking for that address does not:
    # Ray replaces it with the one that routes to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """A Ray that starts inside this block listens on 127.0.0.1, and contacts nothing else."""
    with (
        mock.patch.dict(os.environ, _ENVIRONMENT),
        mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),
        # With the dashboard and usage statistics off, this server still probes three clouds'
        # metadata addresses. Actors and the object store do not need it.
        mock.patch.object(ray._private.node.Node, "start_api_server"),
    ):
        yield


class Lease:
    """Keeps Ray connected. A connection that vecenv made ends with its last lease."""

    _on_own_connection: set["Lease"] = set()  # noqa: RUF012

    def __init__(self) -> None:
        if not ray.is_initialized():
            Lease._on_own_connection.clear()
            _connect()
        elif not Lease._on_own_connection:
            return
        Lease._on_own_connection.add(self)

    def release(self) -> None:
        if self in Lease._on_own_connection:
            Lease._on_own_connection.remove(self)
            if not Lease._on_own_connection:
                ray.shutdown()


def _connect() -> None:
    if os.environ.get("RAY_ADDRESS", "local") not in ("local", ""):
        ray.init()
        return
    with loopback_only():
        ray.init(
            address="local",
            num_cpus=system.usable_cores(),
            resources=NO_TPU,
            include_dashboard=False,
            logging_level=logging.WARNING,
        )
