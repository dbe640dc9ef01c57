"""Starting a game's engine so that no file outlives it, however its owner ends.

The engine writes into its working directory and keeps three named files in /dev/shm. It needs
none of them once it is up, so they exist only during start-up, and a janitor covers that time.
"""

import contextlib
import ctypes
import functools
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, NamedTuple

import vizdoom

from vecenv._core.processes import group_of, send_signal
from vecenv.doom._files import GameFiles, Wads, bots_copied

# An engine's process. ViZDoom reaps it unseen, and its id may then go to a stranger.

INSTANCE_FILE, LIFE_PIPE = "instance", "alive"


class Instance(NamedTuple):
    instance_id: str
    pid: int


class EngineProcess:
    """The engine that is about to start in `folder`. Any thread may ask about it.

    Its launcher script opens the named pipe `LIFE_PIPE`, and then writes its ids to
    `INSTANCE_FILE`. The pipe stays open for as long as the engine runs, on any POSIX system.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._group = folder, os.getpgrp()
        self._instance: Instance | None = None
        self._pipe: int | None = None
        with contextlib.suppress(OSError):  # Some file systems have no pipes.
            os.mkfifo(folder / LIFE_PIPE)
            self._pipe = os.open(folder / LIFE_PIPE, os.O_RDONLY | os.O_NONBLOCK)
            weakref.finalize(self, os.close, self._pipe).atexit = False  # Envs close at exit too.

    def instance(self) -> Instance | None:
        """None until the script has run. Ask once before the folder is removed."""
        if self._instance is None:
            with contextlib.suppress(FileNotFoundError, ValueError):
                instance_id, pid = (self._folder / INSTANCE_FILE).read_text().split()
                self._instance = Instance(instance_id, int(pid))
        return self._instance

    def has_ended(self) -> bool:
        if not (instance := self.instance()):
            return False
        if self._pipe is None:
            return group_of(instance.pid) != self._group
        with contextlib.suppress(BlockingIOError):
            if not os.read(self._pipe, 1):
                return True
        # A script at vizdoom_path may lead a group, and may leave a child that holds the pipe.
        return group_of(instance.pid) not in (self._group, instance.pid)

    def send_signal(self, number: signal.Signals) -> None:
        if (instance := self.instance()) and not self.has_ended():
            send_signal(instance.pid, number)


# Launching.

ENGINE_ERRORS = (
    vizdoom.MessageQueueException,
    vizdoom.SharedMemoryException,
    vizdoom.ViZDoomErrorException,
    vizdoom.ViZDoomIsNotRunningException,
    vizdoom.ViZDoomUnexpectedExitException,
)

_LIFE_CHECK_SECONDS = 0.1
_SHELL = "/bin/sh"
_SHARED_PREFIXES = ("/dev/shm/ViZDoomSM", "/dev/shm/ViZDoomMQCtr", "/dev/shm/ViZDoomMQDoom")

# Stands in for the engine. It changes the folder, which the owner cannot do without disturbing
# its threads, and notes the instance id, which ViZDoom reveals only when start-up is over.
# Left alone, an engine would outlive a killed owner; setpriv has Linux end it too.
_LAUNCHER = """#!{shell}
cd {folder} || exit
exec 9<> {life_pipe}
for argument; do
    [ "$previous" = +viz_instance_id ] && echo "$argument $$" > {instance_file}
    previous=$argument
done
tie="setpriv --pdeathsig KILL"
$tie true 2> /dev/null || tie=
exec {entrance} $tie {engine} "$@" {redirections}
"""

# An engine that waits for other players reports on the terminal, and changes its settings.
_NO_TERMINAL = "< /dev/null > /dev/null 2>&1"

# A line on standard input dismisses it. If the input ends first, the owner was killed. The second
# sweep takes what the engine made in its last moment.
_JANITOR = f"""
read -r dismissed && exit
folder=$1
shift
read -r id pid < "$folder/{INSTANCE_FILE}"
sweep() {{
    rm -rf "$folder"
    [ -z "$id" ] || for prefix; do rm -f "$prefix$id"; done
}}
sweep "$@"
sleep 0.1
sweep "$@"
"""


class EngineLauncher:
    """Starts the engine of one game, as often as needed. `home` is the folder of its .cfg file."""

    def __init__(self, game: vizdoom.DoomGame, home: Path | None = None) -> None:
        self._game, self._home = game, home
        self._executable = os.path.abspath(game.get_vizdoom_path() or vizdoom.exe_path)
        self._process: EngineProcess | None = None
        self._entrance: Sequence[str] | None = None
        self._spoilt = self._abandoned = False
        if game.is_running():
            _unlink_shared_files(game.get_instance_id())

    @functools.cached_property
    def files(self) -> GameFiles:
        return GameFiles(self._game, self._home)

    @functools.cached_property
    def wads(self) -> Wads:
        """The game's WADs, as they were when the env was made.

        Its later launchers are given the first one's.
        """
        return self.files.wads

    @property
    def pid(self) -> int | None:
        """Other threads can learn it while the engine is still starting."""
        process = self._process
        instance = process.instance() if process else None
        return instance.pid if instance else None

    def signal_engine(self, number: signal.Signals) -> None:
        if process := self._process:
            process.send_signal(number)

    def join_network(self, entrance: Sequence[str]) -> None:
        """Start the engine as one of a match, through the command `entrance` if there is one."""
        self._entrance = entrance

    def settle_map(self, is_named: bool = True) -> None:
        """`is_named` is False if the map is known to be only ViZDoom's default."""
        self._game.set_doom_map(self.wads.configured_map(self._game.get_doom_map(), is_named))

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Surround the code that calls `game.init()`."""
        if self._spoilt:
            raise RuntimeError(
                "This DoomGame's engine died during a reset or a demo, after which ViZDoom cannot "
                "use it. Build the env again; VecEnv does so with max_restarts above 0."
            )
        if not (os.path.isfile(self._executable) and os.access(self._executable, os.X_OK)):
            raise FileNotFoundError(
                f"The engine {self._executable} is missing or cannot be run. Correct vizdoom_path, "
                "or remove it to use the engine that comes with ViZDoom."
            )
        self.files.check_readable(self._entrance or ())
        self.wads.check_unchanged(self._game.get_doom_map())
        self.files.keep_relative_paths(self._game)
        bots = self.files.find_bots(self._game.get_game_args())
        process = self._process = None
        folder = Path(tempfile.gettempdir(), f"vecenv-doom-{secrets.token_hex(8)}")
        with _janitor(folder):
            try:
                folder.mkdir(mode=0o700)
                process = self._process = EngineProcess(folder)
                with (
                    bots_copied(bots, folder) if bots else contextlib.nullcontext(),
                    self._with_engine_arguments(folder),
                    self._running_in(folder),
                ):
                    yield
            except vizdoom.ViZDoomNoOpenALSoundException as error:
                raise RuntimeError(
                    "Doom's audio needs OpenAL, which the engine could not load. Install it "
                    "(Debian, Ubuntu: apt-get install libopenal1), or do without the audio buffer."
                ) from error
            finally:
                noted = process.instance() if process else None
                if self._game.is_running():
                    _unlink_shared_files(self._game.get_instance_id())
                elif noted:  # It failed, and may have made them first.
                    _unlink_shared_files(noted.instance_id)
                shutil.rmtree(folder, ignore_errors=True)

    @contextlib.contextmanager
    def changing_episode(self) -> Iterator[None]:
        """Surround `game.new_episode()`: once it has failed, it does nothing, even after `init`."""
        try:
            yield
        except ENGINE_ERRORS:
            self._spoilt = True
            raise

    def while_recording(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """ViZDoom waits for ever for an engine that dies recording, so another thread waits."""
        result: Future[Any] = Future()

        def run() -> None:
            try:
                result.set_result(call(*arguments))
            except BaseException as error:
                result.set_exception(error)

        threading.Thread(target=run, name="vecenv-doom-demo", daemon=True).start()
        while not wait([result], _LIFE_CHECK_SECONDS).done:
            if self.engine_died():
                self._abandon()
                raise vizdoom.ViZDoomErrorException("The Doom engine died during a demo.")
        return result.result()

    def close(self) -> None:
        if self._abandoned:
            return
        if self._game.is_running() and self.engine_died() and self._game.is_recording_episode():
            self._abandon()
        else:
            self._game.close()
        self._process = None

    def _abandon(self) -> None:
        """Closing this game would never end, and its destructor closes it."""
        self._spoilt = self._abandoned = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._game))

    def engine_died(self) -> bool:
        """Whether the engine is known to be gone. ViZDoom itself notices only at its next tic."""
        return self.process_has_ended() or self._spoilt or not self._game.is_running()

    def process_has_ended(self) -> bool:
        """Unlike `engine_died`, it does not touch the game, which another thread may be using."""
        process = self._process
        return process is not None and process.has_ended()

    @contextlib.contextmanager
    def _with_engine_arguments(self, folder: Path) -> Iterator[None]:
        given = self._game.get_game_args()
        # OpenAL 1.19 aborts on the engine's effects, which only echo in maps that ask for it.
        sound = "+snd_efx 0" if self._game.is_audio_buffer_enabled() else ""
        arguments = self.files.engine_arguments(given)
        if self._entrance:
            arguments = self.files.with_links(arguments, folder)
        self._game.set_game_args(f"{sound} {arguments}".strip())
        try:
            yield
        finally:
            self._game.set_game_args(given)

    @contextlib.contextmanager
    def _running_in(self, folder: Path) -> Iterator[None]:
        script = folder / "vizdoom"
        source = _LAUNCHER.format(
            shell=_SHELL,
            folder=shlex.quote(str(folder)),
            life_pipe=LIFE_PIPE,
            instance_file=INSTANCE_FILE,
            entrance=shlex.join(self._entrance or ()),
            engine=shlex.quote(self._executable),
            redirections="" if self._entrance is None else _NO_TERMINAL,
        )
        script.write_bytes(os.fsencode(source))
        script.chmod(0o700)
        if os.path.exists(_SHELL) and os.access(script, os.X_OK):
            self._game.set_vizdoom_path(str(script))
            yield
        elif self._entrance is not None:
            raise RuntimeError(
                f"A match starts its engines with a {_SHELL} script in {folder.parent}, which "
                "cannot be run. Set TMPDIR to a folder that is not mounted noexec."
            )
        else:  # No shell, or a temporary folder that is mounted noexec.
            self._game.set_vizdoom_path(self._executable)
            with contextlib.chdir(folder):
                yield


def _unlink_shared_files(instance_id: str) -> None:
    for prefix in _SHARED_PREFIXES:
        Path(prefix + instance_id).unlink(missing_ok=True)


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
