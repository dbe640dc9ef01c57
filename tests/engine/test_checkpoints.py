import functools
import json
import os
import threading
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import vecenv
from tests.envs import Random, cartpole, factories, play
from tests.matrix import cases, combinations
from tests.support import assert_same, run_python

FIXTURE = Path(__file__).parent / "cartpole-format-1.checkpoint"
NESTED = spaces.Dict(
    text=spaces.Text(4),
    graph=spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
    box=spaces.Box(0, 1, (2,)),
)


pytestmark = pytest.mark.usefixtures("preloaded_workers")


@combinations(mode=["NextStep", "SameStep"], seeding=["gymnasium", "episode"])
def test_continues_bit_for_bit_with_other_workers(mode, seeding, tmp_path):
    made = factories(Random, 7, observation_space=NESTED, action_space=NESTED)
    make = functools.partial(
        vecenv.VecEnv, made, autoreset_mode=mode, seeding=seeding, journal=True, frame_skip=2
    )
    with make(num_workers=2) as envs:
        envs.reset_task([{"goal": np.full(2, i)} for i in range(7)], seed=1)
        for scale in (2.0, 3.0):
            envs.set_attr("scale", scale)
            observations, _, terminated, truncated, _ = play(envs, 2, reset=False)[-1]
        assert 0 < (terminated | truncated).sum() < 7
        envs.save_state(tmp_path / "state")
        envs.log()
        expected = play(envs, 20, seed=5, reset=False), sorted(envs.log().returns)
        envs.set_attr("observe", None)
        assert_same(envs.load_state(tmp_path / "state")[0], observations)
        assert_same((play(envs, 20, seed=5, reset=False), sorted(envs.log().returns)), expected)
    for workers in (0, 3):
        with make(num_workers=workers) as envs:
            assert_same(envs.load_state(tmp_path / "state")[0], observations)
            assert_same((play(envs, 20, seed=5, reset=False), sorted(envs.log().returns)), expected)


def test_format_1_still_opens():
    plain = SyncVectorEnv([cartpole] * 2)
    plain.set_attr("gravity", 9.0)
    plain.reset(seed=0)
    for step in range(40):
        expected = plain.step(np.array([step % 3 == 0, 1], int))[0]
    with vecenv.make("CartPole-v1", 2, journal=True) as envs:
        assert_same(envs.load_state(FIXTURE)[0], expected)
        assert_same(play(envs, 40, reset=False), play(plain, 40, reset=False))


def with_version(version):
    def rewrite(path):
        with zipfile.ZipFile(FIXTURE) as old, zipfile.ZipFile(path, "w") as new:
            document = json.loads(old.read("content.json"))
            new.writestr("content.json", json.dumps({**document, "version": version}))

    return rewrite


def saved_from(*arguments, **keywords):
    def save(path):
        with vecenv.make(*arguments, journal=True, **keywords) as envs:
            play(envs, 3)
            envs.save_state(path)

    return save


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_bytes(b""), "cut short"),
        (lambda path: path.write_bytes(FIXTURE.read_bytes()[:-40]), "cut short"),
        (with_version(5), "newer format version 5"),
        (with_version(1), "damaged"),
        (saved_from("CartPole-v1", 3), "num_envs is 3 there and 2 here"),
        (saved_from("Acrobot-v1", 2), "env is 'Acrobot-v1' there"),
        (saved_from("CartPole-v1", 2, frame_skip=2), "frame_skip is 2 there"),
        (saved_from("CartPole-v1", 2, env_kwargs={"sutton_barto_reward": True}), "envs 0, 1"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_changes_nothing(write, message, tmp_path):
    write(tmp_path / "bad.checkpoint")
    plain = SyncVectorEnv([cartpole] * 2)
    with vecenv.make("CartPole-v1", 2, journal=True) as envs:
        play(envs, 25), play(plain, 25)
        with pytest.raises((OSError, ValueError, vecenv.VecEnvError), match=message) as caught:
            envs.load_state(tmp_path / "bad.checkpoint")
        assert "bad.checkpoint" in str(caught.value)
        assert_same(play(envs, 25, reset=False), play(plain, 25, reset=False))


@cases("stride", sample=[7], rest=[1])
def test_no_flipped_byte_goes_unnoticed(stride, tmp_path):
    whole = FIXTURE.read_bytes()
    with vecenv.make("CartPole-v1", 2, journal=True, num_workers=0) as envs:
        expected = envs.load_state(FIXTURE)
        for position in range(0, len(whole), stride):
            damaged = bytearray(whole)
            damaged[position] ^= 0x55
            (tmp_path / "flipped").write_bytes(damaged)
            try:
                loaded = envs.load_state(tmp_path / "flipped")
            except ValueError as error:
                assert "flipped" in str(error)
            else:  # A byte of no meaning, such as a date.
                assert_same(loaded, expected)


def test_saving_refuses_what_does_not_fit(tmp_path):
    with vecenv.make("CartPole-v1", 1, journal=True) as envs:
        with pytest.raises(gymnasium.error.ResetNeeded):
            envs.save_state(tmp_path / "state")
        envs.reset()
        envs.set_attr("callback", threading.Thread)
        with pytest.raises(TypeError, match=r"Cannot save .*'callback'"):
            envs.save_state(tmp_path / "state")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("sabotage", "message"),
    [
        ("os.fsync = lambda fd: os.kill(os.getpid(), 9)", ""),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))", "Cannot save the checkpoint"),
    ],
)
def test_a_kill_or_a_full_disk_leaves_the_earlier_file_whole(sabotage, message, tmp_path):
    path = tmp_path / "state"
    path.write_bytes(FIXTURE.read_bytes())
    source = f"""if True:
        import os, resource, vecenv
        envs = vecenv.make("CartPole-v1", 2, journal=True)
        envs.reset()
        {sabotage}
        envs.save_state({str(path)!r})
    """
    result = run_python("-c", source)
    assert result.returncode != 0 and message in result.stderr
    assert path.read_bytes() == FIXTURE.read_bytes()


class Crashes(gymnasium.Wrapper):
    """While the file "crashes" is there, a step removes it and ends the process."""

    def step(self, action):
        if Path("crashes").exists():
            if not Path("for ever").exists():
                Path("crashes").unlink()
            os._exit(1)
        return super().step(action)


def test_a_trial_of_a_checkpoint_outlives_a_crash_unless_it_comes_again():
    with vecenv.VecEnv([lambda: Crashes(cartpole())], max_restarts=3) as envs:
        observations = play(envs, 5)[-1][0]
        Path("crashes").touch()
        envs.save_state("state", verify=True)
        Path("crashes").touch(exist_ok=False)
        assert_same(envs.load_state("state")[0], observations)
        assert envs.restart_count == 0
        Path("crashes").touch(exist_ok=False)
        Path("for ever").touch()
        with pytest.raises(vecenv.VecEnvError, match=r"would not load.*WorkerCrash"):
            envs.save_state("state", verify=True)


class Logs(gymnasium.Wrapper):
    def __init__(self, env, mode):
        super().__init__(env)
        self.file = open("log", mode, buffering=1)  # noqa: SIM115

    def step(self, action):
        print(action, file=self.file)
        return super().step(action)


@pytest.mark.parametrize("mode", ["wt", "a"])
def test_a_trial_of_a_checkpoint_leaves_the_envs_own_log_alone(mode):
    with vecenv.VecEnv([lambda: Logs(cartpole(), mode)], journal=True) as envs:
        envs.reset(seed=0)
        envs.step([0])
        envs.save_state("state", verify=True)
        envs.step([1])
        envs.step([1])
        envs.save_state("state", verify=True)
        envs.step([0])
    assert Path("log").read_text() == "0\n1\n1\n0\n"
