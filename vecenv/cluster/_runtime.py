"""Finding the user's Ray, or starting one that keeps to this machine."""

import contextlib
import json
import logging
import os
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import ray
import ray.util.client

from vecenv._core import system
from vecenv._core.errors import VecEnvError
from vecenv._engine.transport.launch import swapped_environment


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
    """Raise if Ray has been shut down.

    Without a connection, most of Ray's calls would start a Ray that is open to the network.
    """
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


# All that vecenv uses of Ray's private parts, and the checks that they are still there.

NO_TPU = {"TPU": 0.0}
"""On a TPU host, Ray would ask the cloud's metadata server for the chips' type."""

# Despite its name, this keeps Ray on 127.0.0.1 everywhere. Asking for that address does not:
# Ray replaces it with the one that routes to 8.8.8.8.
_CLUSTER_SWITCH = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"

_RELIED_ON: dict[str, Callable[[Any], bool]] = {
    "ray_constants:ENABLE_RAY_CLUSTER": lambda value: isinstance(value, bool),
    "ray_constants:ENABLE_RAY_CLUSTERS_ENV_VAR": lambda name: name == _CLUSTER_SWITCH,
    "services:get_node_ip_address": lambda function: _uses(function, "ENABLE_RAY_CLUSTER"),
    "node:Node.start_api_server": callable,
    "node:Node.start_head_processes": lambda method: _uses(method, "start_api_server"),
    "accelerators.tpu:TPUAcceleratorManager.get_resource_name": lambda name: name() in NO_TPU,
}
"""Replacing a name that Ray no longer reads would succeed, so its readers are checked too."""


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """A Ray that starts inside this block listens on 127.0.0.1, and contacts nothing else."""
    for name, is_as_known in _RELIED_ON.items():
        if not _holds(name, is_as_known):
            raise VecEnvError(
                f"vecenv will not start Ray {ray.__version__}: ray._private.{name} has changed, so "
                "it might listen on the network or contact other hosts. Upgrade vecenv, install "
                "an earlier Ray, or call ray.init() yourself first."
            )
    environment = {"RAY_USAGE_STATS_ENABLED": "0", _CLUSTER_SWITCH: "0"}
    if resources := os.environ.get("RAY_OVERRIDE_RESOURCES"):  # It outranks ray.init's.
        environment["RAY_OVERRIDE_RESOURCES"] = json.dumps(json.loads(resources) | NO_TPU)
    # This also takes back the variables that ray.init sets.
    with swapped_environment({**os.environ, **environment}), contextlib.ExitStack() as undo:
        for owner, name, stand_in in (
            (_private("ray_constants"), "ENABLE_RAY_CLUSTER", False),
            # With the dashboard and usage statistics off, this server still probes three clouds'
            # metadata addresses. Actors and the object store do not need it.
            (_private("node:Node"), "start_api_server", lambda *args, **kwargs: None),
        ):
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, stand_in)
        yield


def resource_reader() -> Callable[[], dict[str, dict[str, float]]]:
    """Ray's function for what is free on each node. Its public one gives only the sum."""
    name = "state:available_resources_per_node"
    if not _holds(name, callable):
        raise VecEnvError(
            f"vecenv cannot see the free CPUs of Ray {ray.__version__}: ray._private.{name} has "
            "changed. Upgrade vecenv, or install an earlier Ray."
        )
    return _private(name)


def _private(name: str) -> Any:
    return pkgutil.resolve_name(f"ray._private.{name}")


def _holds(name: str, check: Callable[[Any], bool]) -> bool:
    try:
        return check(_private(name))
    except (ImportError, AttributeError, TypeError):
        return False


def _uses(function: Any, name: str) -> bool:
    return name in function.__code__.co_names
