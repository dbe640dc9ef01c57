"""Finding the user's Ray, or starting one that keeps to this machine."""

import logging
import os

import ray
import ray.util.client

from vecenv._base import system
from vecenv._base.errors import VecEnvError
from vecenv.cluster._internals import NO_TPU, loopback_only, resource_reader


class Lease:
    """Keeps Ray connected. A connection that vecenv made ends with its last lease."""

    _on_own_connection: set["Lease"] = set()  # noqa: RUF012

    def __init__(self) -> None:
        if ray.util.client.ray.is_connected():
            raise _client_refusal("This process has a ray:// connection")
        resource_reader()  # It raises now, before any Ray starts.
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


def check_connected() -> None:
    """Without a connection, most of Ray's calls would start a Ray that is open to the network."""
    if not ray.is_initialized():
        raise VecEnvError(
            "Ray was shut down while these envs were open. Close them, and make new ones."
        )


def _client_refusal(cause: str) -> VecEnvError:
    return VecEnvError(
        f"{cause}, but vecenv must reach the nodes directly, which Ray Client (ray://) does not "
        "allow. Run the script on a node with RAY_ADDRESS=auto, or through `ray job submit`."
    )


def _connect() -> None:
    address = os.environ.get("RAY_ADDRESS", "")
    if "://" in address:
        raise _client_refusal(f"RAY_ADDRESS is {address}")
    if address not in ("local", ""):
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
