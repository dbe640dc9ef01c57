"""Starting the engines of a match side by side, until all have joined the first."""

import contextlib
import errno
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Executor, wait
from pathlib import Path
from typing import Any

import vizdoom

from vecenv._core.processes import STATE, stat_of
from vecenv.doom._game import Game, Start
from vecenv.doom._launch import ENGINE_ERRORS, EngineLauncher

# Where the engines of a match talk. ViZDoom listens on every interface that it can see.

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


# Gathering the players.

JOIN_SECONDS = 30.0
_NUDGE_SECONDS = 0.01
_FORK_SECONDS = 0.001
# The engine counts its naps as time, and nudges make them short.
_NO_OWN_DEADLINE = "+viz_connect_timeout 100000"


class MissedNapError(Exception):
    """A nudge came just after a nap and upset the engine. Starting again is all that it takes."""


def gather(
    games: Sequence[Game], names: Sequence[str], start: Start, network: Network, threads: Executor
) -> None:
    """Start the games' engines, and wait until all have joined.

    If this fails, no engine is left starting. `names` has the player of each game.
    """
    port = network.free_port()
    for game in games:
        role = f"-host {len(games)} -port {port}" if game is games[0] else f"-join 127.0.0.1:{port}"
        game.doom.add_game_args(f"{role} {_NO_OWN_DEADLINE}")
        game.doom.set_seed(start.seed)
        game.launcher.join_network(network.entrance)
    deadline = time.monotonic() + JOIN_SECONDS
    # A fork for one engine would hold another's half-written script open, which then cannot run.
    all_ready = threading.Barrier(len(games))

    def follow_the_host() -> None:
        # OpenBLAS ends its threads at a fork, and can hang if two forks find them running.
        all_ready.wait()
        while games[0].launcher.pid is None and not all_ready.broken:
            time.sleep(_FORK_SECONDS)

    launches = []
    try:
        for game in games:
            when_ready = all_ready.wait if game is games[0] else follow_the_host
            launches.append(threads.submit(game.launch, start.level, when_ready))
        while True:
            waiting = wait(launches, _NUDGE_SECONDS, FIRST_EXCEPTION).not_done
            for name, launch in zip(names, launches, strict=True):
                if launch not in waiting and (error := launch.exception()):
                    raise _failed_start(name, error)
            if not waiting:
                return
            if time.monotonic() > deadline:
                raise _never_joined(games, names)
            for game in games:
                _end_nap(game.launcher)
    except BaseException:
        all_ready.abort()
        while wait(launches, _NUDGE_SECONDS).not_done:
            for game in games:
                game.launcher.signal_engine(signal.SIGKILL)
        raise


def _end_nap(launcher: EngineLauncher) -> None:
    """An engine naps for 0.1 s before each of the eight or so rounds of its handshake.

    Its handler of SIGCHLD ends a nap, and does nothing else but overwrite `errno`.
    """
    with contextlib.suppress(OSError):
        if "nanosleep" in Path(f"/proc/{launcher.pid}/wchan").read_text():
            launcher.signal_engine(signal.SIGCHLD)


def _failed_start(name: str, error: BaseException) -> BaseException:
    if not isinstance(error, ENGINE_ERRORS):
        return error
    if os.strerror(errno.ECHILD) in str(error):
        return MissedNapError()
    return vizdoom.ViZDoomErrorException(
        f"The Doom engine of {name} died before the match began: {error}"
    )


def _never_joined(games: Sequence[Game], names: Sequence[str]) -> Exception:
    absent = [name for name, game in zip(names, games, strict=True) if not _is_talking(game)]
    return vizdoom.ViZDoomErrorException(
        f"The Doom engine of {' and '.join(absent or names)} did not join the match within "
        f"{JOIN_SECONDS:g} s. The machine may be overloaded, the scenario may lack its map, or "
        "with network='host' a firewall may drop UDP on 127.0.0.1."
    )


def _is_talking(game: Game) -> bool:
    """Whether the engine has got as far as opening its UDP socket, and has not been stopped."""
    process = Path(f"/proc/{game.launcher.pid}")
    with contextlib.suppress(OSError):
        if stat_of(process.name)[STATE] in b"Tt":
            return False
        rows = (process / "net/udp").read_text().splitlines()[1:]
        sockets = {f"socket:[{row.split()[9]}]" for row in rows}
        return any(os.readlink(link) in sockets for link in (process / "fd").iterdir())
    return False
