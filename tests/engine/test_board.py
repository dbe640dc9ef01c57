"""Steps through shared memory, and each way in which they fall back on the pipes."""

import contextlib
import os
import signal
import threading

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import vecenv
from tests.envs import Counter, Scripted, Sleeper, cartpole, factories, play
from tests.support import assert_same, eventually
from vecenv._core import system
from vecenv._core.messages import PLAIN_STEP_REPLY, Command, frame
from vecenv._engine.transport import local
from vecenv._engine.transport.board import BOX_BYTES, BoardConnection, ParentBoard, Waiter

pytestmark = [
    pytest.mark.usefixtures("preloaded_workers"),
    pytest.mark.skipif(
        not (system.HAS_WAKEUPS and system.STORES_KEEP_ORDER), reason="Only pipes are used here."
    ),
]


@pytest.fixture
def no_periodic_checks(monkeypatch):
    """A wake-up that gets lost then hangs the test, where it would only have slowed it."""
    monkeypatch.setattr(local, "_CHECK_SECONDS", 1000)


@pytest.fixture
def line():
    """A board, the parent's ends of the pipes, and the worker's connection."""
    commands, replies = os.pipe(), os.pipe()
    with contextlib.closing(ParentBoard(1, Waiter(False), print)) as board:
        connection = BoardConnection(commands[0], replies[1], False, board.files, 0)
        yield board, commands[1], replies[0], connection
    for descriptor in (*commands, *replies):
        os.close(descriptor)


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_no_wake_up_is_lost(workers, no_periodic_checks):
    made = factories(Sleeper, 5, length=10_000)
    pauses = np.random.default_rng(0).random((1500, 5)) < 0.02
    with vecenv.VecEnv(made, num_workers=workers) as envs:
        envs.reset()
        for step, milliseconds in enumerate(pauses.astype(int), 1):
            assert envs.step(milliseconds)[0].tolist() == [[1, step]] * 5


@pytest.mark.parametrize("size", [BOX_BYTES - 1000, BOX_BYTES, 3 * BOX_BYTES])
def test_replies_of_any_size(size, no_periodic_checks):
    made = [Scripted, lambda: Scripted(info={"text": "x" * size}), lambda: Scripted(info={"n": 1})]
    with vecenv.VecEnv(made, num_workers=3, context="fork") as envs:
        assert_same(play(envs, 3), play(SyncVectorEnv(made), 3))


@pytest.mark.parametrize("size", [3000, BOX_BYTES - 8, BOX_BYTES - 7])
@pytest.mark.parametrize("same_for_all", [False, True])
def test_commands_of_any_size(size, same_for_all, no_periodic_checks):
    made = factories(Scripted, 2, action_space=spaces.Box(0, 255, (size,), np.uint8))
    actions = np.random.default_rng(0).integers(0, 256, (3, 2, size), np.uint8)
    if same_for_all:
        actions[:, 1] = actions[:, 0]
    with vecenv.VecEnv(made, num_workers=2, context="fork") as envs:
        envs.reset()
        for batch in actions:
            envs.step(batch)
        assert_same(np.array(envs.get_attr("actions")), actions.swapaxes(0, 1))


def test_a_step_keeps_its_place_before_later_commands(line):
    board, commands, replies, connection = line
    step, echo = frame(Command.STEP, b"actions"), frame(Command.ECHO, b"token")
    read = connection._read

    def both_arrive_after_a_look_at_the_board(size):
        connection._read = read
        board.post(step, None)
        os.write(commands, echo)
        return read(size)

    connection._read = both_arrive_after_a_look_at_the_board
    assert connection.take() == step
    assert not board.all_answered()
    connection.send(PLAIN_STEP_REPLY)
    assert board.all_answered() and board.take_replies() == {0: PLAIN_STEP_REPLY}
    assert connection.take() == echo
    connection.send(echo)
    assert os.read(replies, 100) == echo
    assert connection.take() is None


def test_an_env_that_fails_between_steps_is_reported_by_the_next(tmp_path):
    class Eager(Counter):
        def _prepare_reset(self, seed):
            eventually((tmp_path / "returned").exists)
            (tmp_path / "failed").touch()
            raise OSError("too eager")

    with vecenv.VecEnv([Counter, lambda: Eager(length=1)], num_workers=2) as envs:
        play(envs, 1)
        (tmp_path / "returned").touch()
        assert eventually((tmp_path / "failed").exists)
        with pytest.raises(OSError, match="too eager") as caught:
            envs.step([0, 0])
        assert "Raised in env 1." in caught.value.__notes__
        assert envs.reset()[0][:, 1].tolist() == [0, 0]


def test_a_worker_that_dies_after_its_answer_does_not_step_twice():
    with vecenv.VecEnv(factories(Sleeper, 2, length=9), num_workers=2, max_restarts=1) as envs:
        envs.reset()
        killer = threading.Timer(0.1, os.kill, (envs.worker_pids[0], signal.SIGKILL))
        killer.start()
        assert envs.step([0, 300])[0].tolist() == [[1, 1], [1, 1]]
        killer.join()
        assert envs.step([0, 0])[0].tolist() == [[1, 2], [1, 2]]
        assert envs.restart_count == 1


@pytest.mark.parametrize("missing", ["HAS_WAKEUPS", "STORES_KEEP_ORDER"])
def test_other_systems_get_the_same_results_by_pipe(missing, monkeypatch):
    monkeypatch.setattr(system, missing, False)
    plain = SyncVectorEnv([cartpole] * 3)
    with vecenv.VecEnv([cartpole] * 3, num_workers=2, max_restarts=1) as envs:
        assert envs._pool.transport.board is None
        assert_same(play(envs, 40), play(plain, 40))
        os.kill(envs.worker_pids[1], signal.SIGKILL)
        assert_same(play(envs, 40, reset=False), play(plain, 40, reset=False))
