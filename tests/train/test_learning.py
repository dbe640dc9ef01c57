import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("preloaded_workers")

QUICK = "--out run --set num_envs=8 rollout_steps=16 score_episodes=16 video_seconds=0 gamma=0.5"


def scores():
    saved = json.loads(Path("run/score.json").read_text())
    return saved["mean_return"], saved["random_mean_return"]


@pytest.mark.parametrize(
    ("shown", "answer", "more"),
    [
        ("vector", "box", "--steps 4000"),
        ("category", "multidiscrete", "--steps 4000 sampling=central"),
        ("image", "multibinary", "--steps 2500"),
        ("text", "discrete", "--steps 6000 --algo a2c"),
    ],
)
def test_every_kind_of_space_is_learned(command, shown, answer, more):
    steps, count, *rest = more.split()
    kwargs = f"--kwarg shown={shown} --kwarg answer={answer}"
    command(f"train tests.train.envs:Quiz {kwargs} {steps} {count} {QUICK} {' '.join(rest)}")
    trained, random = scores()
    assert trained > 7 and trained > random + 3


def test_only_the_gru_remembers(command):
    train = f"train tests.train.envs:Recall --steps 3000 {QUICK} gamma=0.9 minibatch_size=64"
    command(f"{train} --recurrent")
    assert json.loads(command("eval run --json --greedy"))["mean_return"] == 1
    command(f"{train} --out plain")
    assert json.loads(command("eval plain --json --greedy"))["mean_return"] < 0.7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tests.train.envs:Quiz --kwarg answer=dict", "action space is a Dict"),
        ("tests.train.envs:Quiz --kwarg shown=sequence", "observation['cue'] is a Sequence"),
        (
            "CartPole-v1 --set learning_rat=1",
            "no setting 'learning_rat'. Did you mean learning_rate?",
        ),
        ("CartPole-v1 --set gamma=0,9", "gamma must be a number from 0 to 1, not (0, 9)"),
        ("CartPole-v1 --set epochs=2.5", "epochs must be a whole number above 0"),
        ("CartPole-v1 --set sampling=gpu", "sampling must be workers or central"),
        ("CartPole-v1 --set epochs", "--set takes NAME=VALUE"),
        ("CartPole-v1 --steps 0", "steps must be a whole number above 0"),
        ("CartPole-v1 --device gpu", "torch cannot use the device 'gpu'"),
        ("CartPole-v1 --wrapper gymnasium.wrappers:Nothing", "no function or class 'Nothing'"),
        ("CartPole-v1 --wrapper tests.train.envs:broken_rewards", "loss became NaN"),
        ("CartPol-v1", "CartPole"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_folder_free(command, arguments, message):
    assert message in command(f"train {arguments} --out run", status=1)
    assert not Path("run").exists()
