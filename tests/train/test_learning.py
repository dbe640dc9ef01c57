import json
import re
from pathlib import Path

import pytest

from tests.matrix import cases

pytestmark = pytest.mark.usefixtures("torch_workers")

QUICK = (
    "--out run --set num_envs=8 workers=1 sampling=central rollout_steps=16 score_episodes=16 "
    "video_seconds=0 gamma=0.5"
)


def scores():
    saved = json.loads(Path("run/score.json").read_text())
    return saved["mean_return"], saved["random_mean_return"]


@cases(
    "shown,answer,more",
    [
        ("vector", "box", "--steps 5000 sampling=workers learning_rate=0.003"),
        ("text", "discrete", "--steps 6000 --algo a2c"),
    ],
    [
        ("image", "multibinary", "--steps 2500"),
        ("category", "multidiscrete", "--steps 4000"),
        ("vector", "dict", "--steps 4000"),
    ],
)
def test_every_kind_of_space_is_learned(command, shown, answer, more):
    steps, count, *rest = more.split()
    kwargs = f"--kwarg shown={shown} --kwarg answer={answer}"
    command(f"train tests.train.envs:Quiz {kwargs} {steps} {count} {QUICK} {' '.join(rest)}")
    trained, random = scores()
    assert trained > 7 and trained > random + 3


@cases(
    "source,said",
    [("observation", "observation['action_mask']"), ("info", "info[")],
    [("method", "action_masks()")],
)
def test_masks_are_obeyed_in_training_scoring_and_random_play(command, source, said):
    train = f"train tests.train.envs:Doors --kwarg source={source} --steps 3000 {QUICK}"
    printed = command(f"{train} learning_rate=0.01 max_restarts=0 info_keywords=success")
    trained, random = scores()
    assert f"Masks:     from {said}" in printed and trained > 8 and 4 < random < 6
    assert re.search(r"steps/s .* success [01]\.\d", printed)
    assert json.loads(Path("run/score.json").read_text())["extras"]["success"] > 0.6
    if source == "info":
        with pytest.raises(AssertionError, match="an illegal move"):
            command(f"{train} masks=false max_restarts=0 --out unmasked")


def test_a_wrappers_statistics_go_with_the_weights_and_its_rewards_do_not(command):
    wrappers = [f"--wrapper gymnasium.wrappers:Normalize{w}" for w in ("Observation", "Reward")]
    printed = command(f"train tests.train.envs:Sides {' '.join(wrappers)} --steps 4000 {QUICK}")
    assert "the running statistics of NormalizeObservation" in printed
    assert 7.5 < scores()[0] <= 8
    assert 7 < json.loads(Path("run/curve.json").read_text())[-1]["means"]["return"] <= 8


@pytest.mark.matrix
def test_only_the_gru_remembers(command):
    train = f"train tests.train.envs:Recall --steps 3000 {QUICK} gamma=0.9 minibatch_size=64"
    command(f"{train} --recurrent")
    assert json.loads(command("eval run --json --greedy"))["mean_return"] == 1
    command(f"{train} --out plain")
    assert json.loads(command("eval plain --json --greedy"))["mean_return"] < 0.7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tests.train.envs:Quiz --kwarg answer=integers", "action space is a Box of integers"),
        ("tests.train.envs:Quiz --kwarg shown=sequence", "observation['cue'] is a Sequence"),
        (
            "CartPole-v1 --set learning_rat=1",
            "no setting 'learning_rat'. Did you mean learning_rate?",
        ),
        ("CartPole-v1 --set gamma=0,9", "gamma must be a number from 0 to 1, not (0, 9)"),
        ("CartPole-v1 --set epochs=2.5", "epochs must be a whole number above 0"),
        ("CartPole-v1 --set algo=sac", "algo must be ppo or a2c"),
        ("CartPole-v1 --set epochs", "--set takes NAME=VALUE"),
        ("CartPole-v1 --steps 0", "steps must be a whole number above 0"),
        ("CartPole-v1 --device gpu", "torch cannot use the device 'gpu'"),
        ("CartPole-v1 --wrapper gymnasium.wrappers:Nothing", "no function or class 'Nothing'"),
        ("CartPole-v1 --wrapper tests.train.envs:broken_rewards", "loss became NaN"),
        ("CartPol-v1", "CartPole"),
        ("CartPole-v1 --network torch.nn:Nothing", "no function or class 'Nothing'"),
        ("CartPole-v1 --init nowhere", "nowhere has no run.json"),
        ("CartPole-v1 --set out=elsewhere", "no setting 'out'"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_folder_free(command, arguments, message):
    assert message in command(
        f"train {arguments} --out run --set workers=1 sampling=central", status=1
    )
    assert not Path("run").exists()
