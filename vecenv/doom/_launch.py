"""Starting a game's engine so that no file outlives it, however its owner ends.

The engine writes into its working directory and keeps three named files in /dev/shm. It needs
none of them once it is up, so they exist only during start-up, and a janitor covers that time.
"""

import contextlib
import os
import secrets
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import vizdoom

from vecenv.doom._wads import resolve_files, settle_map

ENGINE_ERRORS = (
    vizdoom.MessageQueueException,
    vizdoom.SharedMemoryException,
    vizdoom.ViZDoomErrorException,
    vizdoom.ViZDoomIsNotRunningException,
    vizdoom.ViZDoomUnexpectedExitException,
)

_SHELL = "/bin/sh"
_SHARED_PREFIXES = ("/dev/shm/ViZDoomSM", "/dev/shm/ViZDoomMQCtr", "/dev/shm/ViZDoomMQDoom")

# Stands in for the engine. It changes the folder, which the owner cannot do without disturbing
# its threads, and notes the instance id, which ViZDoom reveals only when start-up is over.
# Left alone, an engine would outlive a killed owner; setpriv has Linux end it too.
_LAUNCHER = """#!{shell}
cd {folder} || exit
for argument; do
    [ "$previous" = +viz_instance_id ] && echo "$argument $$" > instance
    previous=$argument
done
tie="setpriv --pdeathsig KILL"
$tie true 2> /dev/null || tie=
exec $tie {engine} "$@"
"""

# A line on standard input dismisses it. If the input ends first, the owner was killed. The second
# sweep takes what the engine made in its last moment.
_JANITOR = """
read -r dismissed && exit
folder=$1
shift
read -r id pid < "$folder/instance"
sweep() {
    rm -rf "$folder"
    [ -z "$id" ] || for prefix; do rm -f "$prefix$id"; done
}
sweep "$@"
sleep 0.1
sweep "$@"
"""


class Launcher:
    """Starts the engine of one game, as often as needed."""

    def __init__(self, game: vizdoom.DoomGame) -> None:
        self._game = game
        self._executable = os.path.abspath(game.get_vizdoom_path() or vizdoom.exe_path)
        self._pid: int | None = None
        self._spoilt = False
        self._unlink_shared_files()

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Surround the code that calls `game.init()`."""
        if self._spoilt:
            raise RuntimeError(
                "This DoomGame's engine died during a reset, after which ViZDoom cannot start "
                "episodes in it. Build the env again; VecEnv does so with max_restarts above 0."
            )
        resolve_files(self._game)
        settle_map(self._game)
        self._pid = None
        folder = Path(tempfile.gettempdir(), f"vecenv-doom-{secrets.token_hex(8)}")
        with _janitor(folder):
            try:
                folder.mkdir(mode=0o700)
                with self._running_in(folder):
                    yield
            finally:
                self._unlink_shared_files()
                shutil.rmtree(folder, ignore_errors=True)

    @contextlib.contextmanager
    def changing_episode(self) -> Iterator[None]:
        """Surround `game.new_episode()`: once it has failed, it does nothing, even after `init`."""
        try:
            yield
        except ENGINE_ERRORS:
            self._spoilt = True
            raise

    def engine_died(self) -> bool:
        """Whether the engine is known to be gone. ViZDoom itself notices only at its next tic."""
        try:
            if self._pid is not None:
                os.kill(self._pid, 0)
        except (ProcessLookupError, PermissionError):
            return True
        return self._spoilt or not self._game.is_running()

    @contextlib.contextmanager
    def _running_in(self, folder: Path) -> Iterator[None]:
        script = folder / "vizdoom"
        source = _LAUNCHER.format(
            shell=_SHELL, folder=shlex.quote(str(folder)), engine=shlex.quote(self._executable)
        )
        script.write_bytes(os.fsencode(source))
        script.chmod(0o700)
        if os.path.exists(_SHELL) and os.access(script, os.X_OK):
            self._game.set_vizdoom_path(str(script))
            yield
            self._pid = int((folder / "instance").read_text().split()[1])
        else:  # No shell, or a temporary folder that is mounted noexec.
            self._game.set_vizdoom_path(self._executable)
            with contextlib.chdir(folder):
                yield

    def _unlink_shared_files(self) -> None:
        if self._game.is_running():
            for prefix in _SHARED_PREFIXES:
                Path(prefix + self._game.get_instance_id()).unlink(missing_ok=True)


@contextlib.contextmanager
def _janitor(folder: Path) -> Iterator[None]:
    if not os.path.exists(_SHELL):
        yield
        return
    janitor = subprocess.Popen(
        [_SHELL, "-c", _JANITOR, "vecenv-doom-janitor", folder, *_SHARED_PREFIXES],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={"PATH": os.pathsep.join([os.defpath, *os.get_exec_path()])},
        process_group=0,
    )
    try:
        yield
    finally:
        janitor.communicate(b"\n")
