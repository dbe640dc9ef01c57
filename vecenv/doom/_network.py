"""Where the engines of a match talk. ViZDoom listens on every interface that it can see."""

import os
import shutil
import socket
import subprocess
import sys
import weakref
from typing import Any

_DOOM_PORT = 5029
_HOW_TO_ALLOW = (
    "Allow user namespaces, so that `unshare -Urn true` works. On Ubuntu 24.04 and later, that "
    "takes `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`. In Docker, it takes a "
    "seccomp profile that allows them."
)

# Runs in new namespaces. It brings the loopback up (SIOCSIFFLAGS, IFF_UP), and stays until its
# input ends.
_FOUNDER = """
import _socket, fcntl, struct, sys
fcntl.ioctl(_socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
print("up", flush=True)
sys.stdin.read()
"""


class PrivateNetwork:
    """A network namespace with nothing but a loopback. Descriptors keep it, so no process must."""

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise _refusal("only Linux has those.")
        for program in ("unshare", "nsenter"):
            if not shutil.which(program):
                raise _refusal(f"{program} is not installed. Install util-linux.")
        with subprocess.Popen(
            ["unshare", "-Urn", sys.executable, "-I", "-S", "-c", _FOUNDER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as founder:
            assert founder.stdout and founder.stdin
            if founder.stdout.readline() != "up\n":
                complaint = founder.communicate()[1].strip().rpartition("\n")[2]
                raise _refusal(f"Linux refused one ({complaint}). {_HOW_TO_ALLOW}")
            user, net = (
                os.open(f"/proc/{founder.pid}/ns/{kind}", os.O_RDONLY) for kind in ("user", "net")
            )
            founder.kill()  # A fork of this process could keep its input open.
        self.close = weakref.finalize(self, _close_descriptors, user, net)
        self._user, self._net = user, net

    @property
    def entrance(self) -> list[str]:
        """A command that runs the rest of its line in this network."""
        ours = f"/proc/{os.getpid()}/fd"
        namespaces = f"--user={ours}/{self._user}", f"--net={ours}/{self._net}"
        return ["nsenter", *namespaces, "--preserve-credentials"]

    def free_port(self) -> int:
        return _DOOM_PORT


class HostNetwork:
    """The machine's own network."""

    def __init__(self) -> None:
        self.entrance: list[str] = []

    def free_port(self) -> int:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.bind(("127.0.0.1", 0))
            return probe.getsockname()[1]

    def close(self) -> None:
        pass


Network = PrivateNetwork | HostNetwork


def open_network(name: Any) -> Network:
    if name not in ("private", "host"):
        raise ValueError(f"network is 'private' or 'host', not {name!r}.")
    return PrivateNetwork() if name == "private" else HostNetwork()


def _refusal(reason: str) -> RuntimeError:
    return RuntimeError(
        f"A match keeps its engines in a network namespace of their own, and {reason} As a last "
        "resort, pass network='host'. The engines then listen for UDP on every interface of this "
        "machine, where anyone who can reach it can join or disturb the match."
    )


def _close_descriptors(*descriptors: int) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
