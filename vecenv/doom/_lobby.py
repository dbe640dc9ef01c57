"""Starting the engines of a match side by side, until all have joined the first."""

import contextlib
import errno
import os
import signal
import threading
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Executor, wait
from pathlib import Path

import vizdoom

from vecenv._base.processes import STATE, stat_of
from vecenv.doom._game import Game, Start
from vecenv.doom._launch import ENGINE_ERRORS, EngineLauncher
from vecenv.doom._network import Network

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
    """If this fails, no engine is left starting. `names` has the player of each game."""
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
