"""env-vizdoom-turbo as a contender. It replaces `vizdoom`, so it plays in another interpreter."""

import contextlib
import json
import os
import select
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vecenv._bench.race import Contender, Slice

PEER = "env-vizdoom-turbo"
PEERS_PLAYER = Path(__file__).with_name("turbo_player.py")
OUR_PLAYER = Path(__file__).with_name("turbo_engine_player.py")
# Keeps PYTHONPATH and the script's folder, which hold our modules, out of its imports.
_ISOLATED = "-I"
_SECONDS_TO_ANSWER, _SECONDS_TO_CLOSE = 60, 30


def why_unusable(python: str) -> str | None:
    """What keeps this interpreter from running the peer, if anything."""
    command = [python, _ISOLATED, "-c", "import env_vizdoom_turbo"]
    try:
        probe = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except OSError as error:
        return f"cannot run {python}: {error.strerror}"
    if not probe.returncode:
        return None
    reason = probe.stderr.strip().rpartition("\n")[2] or f"exit code {probe.returncode}"
    return f"{python} cannot import {PEER} ({reason}); install it there, under Python 3.14"


@contextlib.contextmanager
def turbo(
    python: str, workload: dict[str, Any], script: Path = PEERS_PLAYER
) -> Iterator[tuple[Contender, str]]:
    """Start the player's games, and yield their contender and its first line."""
    command = [python, _ISOLATED, str(script), json.dumps(workload)]
    pipe = subprocess.PIPE
    # It writes into its working and temporary folders. Ours is removed even if the job is killed.
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        env = {**os.environ, "TMPDIR": folder}
        player = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=folder, env=env)

        def answer() -> str:
            assert player.stdout
            if not select.select([player.stdout], [], [], _SECONDS_TO_ANSWER)[0]:
                player.kill()
                raise RuntimeError(f"{PEER} has not answered for {_SECONDS_TO_ANSWER} s.")
            if line := player.stdout.readline():
                return line.strip()
            raise RuntimeError(f"{PEER}'s process ended with exit code {player.wait()}.")

        def contender(seconds: float) -> Slice:
            print(seconds, file=player.stdin, flush=True)
            return Slice(*map(float, answer().split()))

        try:
            yield contender, answer()
        finally:
            try:
                player.communicate(timeout=_SECONDS_TO_CLOSE)
            finally:
                player.kill()
                player.wait()
