"""A match's engines: their network, their deaths, and what they leave."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import vizdoom

from tests.doom.match_support import needs_namespaces, write_arena
from tests.doom.support import engines
from tests.doom.test_leftovers import shared_files
from tests.matrix import cases
from tests.support import ROOT, alive, eventually, run_script
from vecenv.doom import DoomMatch, _lobby

IDLE = {"player_0": 0, "player_1": 0}

OWNER = """
from vecenv.doom import DoomMatch
from vecenv.multiagent import MultiAgentVecEnv
envs = MultiAgentVecEnv([lambda: DoomMatch("multi_duel")], num_workers={workers})
envs.reset(seed=0)
print("ready", flush=True)
if input() == "raise":
    raise RuntimeError
"""

# It refuses to run unless its own network has nothing but the loopback.
ON_HOST_NETWORK = """
import fcntl, os, socket, struct
from tests.doom.match_support import checksums, random_match
from tests.doom.support import engines
from vecenv.doom import DoomMatch
assert os.readlink("/proc/self/ns/net") != {outside!r}
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
first, second = (DoomMatch("multi_duel", network="host") for _ in range(2))
runs = [checksums(random_match(env, seed=1, steps=50)) for env in (first, second)]
networks = [os.readlink(f"/proc/{{engine.pid}}/ns/net") for engine in engines()]
assert networks == [os.readlink("/proc/self/ns/net")] * 4
assert runs[0] == runs[1]
first.close()
second.close()
"""


def network_of(pid):
    return os.readlink(f"/proc/{pid}/ns/net")


def engine_script(folder, prelude):
    """A .cfg file whose joining engines run some shell first."""
    script = folder / "engine"
    script.write_text(
        f'#!/bin/sh\ncase "$*" in *-join*) {prelude};; esac\nexec {vizdoom.exe_path} "$@"'
    )
    script.chmod(0o700)
    return write_arena(folder / "my.cfg", "vizdoom_path = engine")


@needs_namespaces
def test_each_match_has_a_network_of_its_own_and_close_leaves_nothing():
    descriptors = os.listdir("/proc/self/fd")
    with (
        contextlib.closing(DoomMatch("multi_duel")) as first,
        contextlib.closing(DoomMatch("multi_duel")) as second,
    ):
        first.reset()
        second.reset()
        children = psutil.Process().children()
        networks = [network_of(engine.pid) for engine in engines()]
        assert len(networks) == 4 and len(set(networks)) == 2 and network_of("self") not in networks
        own_sockets = Path("/proc/self/net/udp").read_text().split()
        for engine in engines():
            rows = Path(f"/proc/{engine.pid}/net/udp").read_text().splitlines()[1:]
            assert len(rows) == 2 and not any(row.split()[9] in own_sockets for row in rows)
            routes = Path(f"/proc/{engine.pid}/net/route").read_text().splitlines()[1:]
            assert not routes and not any(map(Path.exists, shared_files(engine.cmdline())))
        assert not any(child.name() in ("unshare", "nsenter") for child in children)
    assert not engines() and len(os.listdir("/proc/self/fd")) <= len(descriptors)


@needs_namespaces
def test_matches_on_the_host_network_share_it():
    source = ON_HOST_NETWORK.format(outside=network_of("self"))
    result = subprocess.run(
        ["unshare", "-Urn", sys.executable, "-c", source],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert result.returncode == 0, result.stderr


def test_a_refused_namespace_names_the_way_out(tmp_path, monkeypatch):
    (tmp_path / "unshare").write_text("#!/bin/sh\necho 'Operation not permitted' >&2; exit 1")
    (tmp_path / "unshare").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    message = (
        r"Linux refused one \(Operation not permitted\).*"
        r"sysctl kernel.apparmor_restrict_unprivileged_userns=0.*network='host'.*every interface"
    )
    with pytest.raises(RuntimeError, match=message):
        DoomMatch("cig")


@needs_namespaces
@cases(
    "role,number",
    [("-join", signal.SIGKILL)],
    [("-host", signal.SIGKILL), ("-join", signal.SIGTERM), ("-host", signal.SIGTERM)],
)
def test_a_dead_engine_is_a_prompt_error_that_names_its_player(role, number):
    with contextlib.closing(DoomMatch("multi_duel", variables=["PLAYER_NUMBER"])) as env:
        env.reset(seed=0)
        seats = {own["PLAYER_NUMBER"]: agent for agent, own in env.get_game_variables().items()}
        [victim] = [engine for engine in engines() if role in engine.cmdline()]
        victim.send_signal(number)
        began = time.monotonic()
        with pytest.raises(vizdoom.ViZDoomErrorException, match=f"{seats[role == '-join']} died"):
            for _ in range(20):
                env.step(IDLE)
        assert time.monotonic() - began < 3 and not engines() and not env.agents
        env.reset()
        env.step(IDLE)


@needs_namespaces
@pytest.mark.matrix
def test_an_engine_that_waits_for_a_dead_peer_is_not_blamed():
    with contextlib.closing(DoomMatch("multi_duel", variables=["PLAYER_NUMBER"])) as env:
        env.reset(seed=0)
        joiner = list(env._match.engines)[1]
        env._match._host.advance_action(1)  # Its next tic now needs the joiner.
        [victim] = [engine for engine in engines() if "-join" in engine.cmdline()]
        victim.kill()
        with pytest.raises(vizdoom.ViZDoomErrorException, match=f"{joiner} died"):
            env.step(IDLE)


@needs_namespaces
@pytest.mark.parametrize(
    ("prelude", "message"),
    [("exit 1", "died before the match began"), ("exec sleep 100", "did not join .* within 3 s")],
)
def test_an_engine_that_never_joins_is_named(tmp_path, monkeypatch, prelude, message):
    monkeypatch.setattr(_lobby, "JOIN_SECONDS", 3)
    with contextlib.closing(DoomMatch(engine_script(tmp_path, prelude))) as env:
        with pytest.raises(vizdoom.ViZDoomErrorException, match=rf"of player_\d {message}"):
            env.reset(seed=0)
        assert not engines()


@needs_namespaces
@cases(
    "workers,ending",
    [(0, "SIGKILL"), (0, "start-up")],
    [(0, "end"), (0, "raise"), (0, "SIGTERM")]
    + [(1, how) for how in ("end", "raise", "SIGTERM", "SIGKILL", "start-up")],
)
def test_nothing_outlives_a_script_that_never_closes(tmp_path, workers, ending):
    temporary = tmp_path / "temporary files"
    temporary.mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", OWNER.format(workers=workers)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "TMPDIR": str(temporary), "PYTHONPATH": str(ROOT)},
        text=True,
    ) as owner:
        if ending == "start-up":
            assert eventually(lambda: len(engines(owner.pid)) == 2, 30)
        else:
            assert owner.stdout.readline() == "ready\n"
        family = psutil.Process(owner.pid).children(recursive=True)
        files = [file for engine in engines(owner.pid) for file in shared_files(engine.cmdline())]
        if ending in ("end", "raise"):
            owner.communicate(ending)
        else:
            owner.send_signal(signal.SIGTERM if ending == "SIGTERM" else signal.SIGKILL)

    def left():
        processes = [process for process in family if alive(process.pid)]
        return [*processes, *filter(Path.exists, files), *temporary.iterdir()]

    assert eventually(lambda: not left()), left()
    assert os.listdir() == [temporary.name]


def test_a_match_starts_while_blas_has_threads(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    script = """
        import numpy as np, scipy.linalg
        from vecenv.doom import DoomMatch
        match, matrix = DoomMatch("multi_duel"), np.ones((400, 400))
        for seed in range(4):
            scipy.linalg.blas.dgemm(1.0, matrix, matrix @ matrix)
            observations, _ = match.reset(seed=seed)
        match.close()
        print(*observations)
    """
    assert run_script(script) == "player_0 player_1\n"
