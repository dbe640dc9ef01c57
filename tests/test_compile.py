"""A compiled policy does what its module does, or says why it cannot be compiled."""

import cProfile
import gc
import itertools
import pickle
import random
import sys
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Bernoulli, Categorical, Normal

import vecenv
from tests.matrix import sampled
from tests.support import assert_same
from tests.test_compile_operators import clamped_through_a_view
from vecenv._compile.runtime import Noise
from vecenv.sampling import PolicyOutput, Sampler, WorkerSampler
from vecenv.torch import TorchPolicy, compile_policy, to_numpy

OBSERVATIONS = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    np.random.seed(0)


class Player(nn.Linear):
    """`how(module, observations)` is its forward pass."""

    def __init__(self, how):
        super().__init__(4, 2)
        self.how, self.calls, self.norm = how, 0, nn.BatchNorm1d(4)

    def scores(self, observations):
        return super().forward(observations)

    def forward(self, observations):
        return self.how(self, observations)


def explore(player, observations):
    choices = Categorical(logits=player.scores(observations))
    actions = choices.sample()
    return PolicyOutput(actions, {"log_probs": choices.log_prob(actions)})


class Seer(nn.Module):
    def __init__(self):
        super().__init__()
        self.cnn = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Flatten())
        self.gru, self.head = nn.GRUCell(4 * 5 * 7 + 3, 6), nn.Linear(6, 2)

    def initial_state(self, rows):
        return torch.ones(rows, 6)

    def forward(self, observations, state):
        keys = nn.functional.one_hot(observations["key"], 3)
        state = self.gru(torch.cat([self.cnn(observations["screen"] / 255), keys], 1), state)
        return self.head(state), state


def test_it_agrees_with_torch_on_other_rows_and_weights():
    def batch(rows):
        screens = np.random.randint(256, size=(rows, 3, 12, 16), dtype=np.uint8)
        return {"screen": screens, "key": np.random.randint(3, size=rows)}

    policy = pickle.loads(pickle.dumps(compile_policy(Seer(), batch(2), required=True)))
    for rows, module in ((1, Seer()), (37, Seer())):
        policy.set_weights(module.state_dict())
        arguments = batch(rows), np.random.rand(rows, 6).astype(np.float32)
        for ours, theirs in zip(policy(*arguments), TorchPolicy(module)(*arguments), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)


CHANCES = torch.tensor([0.1, 0.0, 0.6, 0.3])
DRAWS = {
    "multinomial": lambda x: CHANCES.expand_as(x).multinomial(1),
    "Categorical": lambda x: Categorical(CHANCES.expand_as(x)).sample(),
    "Normal": lambda x: Normal(x + 2, 3.0).sample(),
    "rsample": lambda x: Normal(x + 2, 3.0).rsample(),
    "bernoulli": lambda x: torch.bernoulli((x - 1).sigmoid()),
    "randint": lambda x: torch.randint(2, 5, (x.shape[0],)),
    "rand": lambda x: torch.rand(x.shape[0], 2),
    "uniform_": lambda x: torch.empty_like(x).uniform_(-1, 3),
    "uniform_ by keyword": lambda x: torch.empty_like(x).uniform_(to=3),
    "exponential_": lambda x: torch.empty_like(x).exponential_(0.5),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_follow_torchs_distribution(name):
    player, zeros = Player(lambda _, x: DRAWS[name](x)), np.zeros((20_000, 4), np.float32)
    ours, theirs = compile_policy(player, OBSERVATIONS, required=True)(zeros), TorchPolicy(player)
    theirs = theirs(zeros)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    for edge in np.quantile(theirs, [0.05, 0.25, 0.5, 0.75, 0.95]):
        assert np.mean(ours <= edge) == pytest.approx(np.mean(theirs <= edge), abs=0.02)


def counting(player, x):
    player.calls += 1
    return x * player.calls


LOST_IN_A_TRACE = {
    "takes a tensor or its size into Python": lambda _, x: x if x.sum() > 0 else -x,
    "takes a tensor or its size": lambda _, x: torch.zeros(len(x)),
    "a tensor or its size into": lambda _, x: torch.stack([*x]),
    "or its size into Python": lambda _, x: x * x.max().item(),
    "draws in Python": lambda _, x: x + random.random(),
    "in NumPy": lambda _, x: x + np.random.rand(),
    "dropout": lambda _, x: nn.functional.dropout(x),
    "does not draw for each row": lambda _, x: x + torch.randn(4),
    "several samples": lambda _, x: x.softmax(1).multinomial(2),
    "batch statistics": lambda player, x: player.norm(x),
    "a counter": counting,
    "more than tensors": lambda _, x: PolicyOutput(x, {"guess": x.numpy()}),
    "tensor or its size into Python": lambda _, x: x * torch.allclose(x, x.clamp(-9, 9)),
    "its size into Python": lambda _, x: x * torch.tensor([x.max() > 9]),
    "size into Python": lambda _, x: torch.stack([x[row] for row in range(x.shape[0])]),
    "tensor or its size into": lambda _, x: x.roll((x.max() > 1e9).long(), 1),
    "a tensor or its size": lambda _, x: x[:, [(x.max() > 1e9).long()]],
    "calls atan2": lambda _, x: x.atan2(x),
    "with out=": lambda _, x: torch.add(x, 1, out=torch.empty_like(x)),
    "a generator of its own": lambda _, x: torch.rand(x.shape, generator=torch.Generator()),
    "half precision": lambda _, x: torch.rand(x.shape, dtype=torch.float16),
    "65,536 choices": lambda _, x: torch.randint(1 << 30, x.shape),
    "it draws in": lambda _, x: (np.random.seed(0), x)[1],
    r"calls time\(\)": lambda _, x: x * (time.time() > 0),
    r"calls urandom\(\)": lambda _, x: x * (np.random.default_rng().random() < 2),
}


@pytest.mark.parametrize("cause", LOST_IN_A_TRACE)
def test_what_a_trace_would_lose_is_refused_with_its_cause(cause):
    with pytest.raises(ValueError, match=f"cannot be compiled: .*{cause}"):
        compile_policy(Player(LOST_IN_A_TRACE[cause]), OBSERVATIONS, required=True)


STEPS, RNG, HISTORY, TICKS = (
    0,
    np.random.default_rng(0),
    {"seen": []},
    (n for n in itertools.count()),
)


class Settings:
    epsilon = 1.0


def count_in_a_global():
    global STEPS
    STEPS += 1


def decay_in_a_class():
    Settings.epsilon *= 0.999


def counter_in_a_closure():
    calls = 0

    def count():
        nonlocal calls
        calls += 1

    return count


CHANGES = {
    "STEPS": count_in_a_global,
    "Settings": decay_in_a_class,
    "RNG": lambda: RNG.random(),
    "HISTORY": lambda: HISTORY["seen"].append(0),
    "TICKS": lambda: next(TICKS),
    "calls": counter_in_a_closure(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_outside_the_module_is_refused_by_its_name(name, monkeypatch):
    class Changing(nn.Linear):
        def forward(self, x):
            sys.change()  # Out of sight, so that only the function that runs can show it.
            return x

    monkeypatch.setattr(sys, "change", CHANGES[name], raising=False)
    with pytest.raises(ValueError, match=f"a call changes '{name}'"):
        compile_policy(Changing(1, 1), OBSERVATIONS, required=True)


def test_globals_that_are_only_read_compile_and_a_profiler_goes_on():
    with cProfile.Profile() as profile:
        player = Player(lambda _, x: x * Settings.epsilon * len(HISTORY))
        policy = compile_policy(player, OBSERVATIONS, required=True)
        counter_in_a_closure()
    assert "counter_in_a_closure" in str([entry.code for entry in profile.getstats()])
    np.testing.assert_allclose(policy(OBSERVATIONS), OBSERVATIONS * Settings.epsilon)


def test_a_trace_that_differs_only_far_away_is_refused():
    far = Player(lambda _, x: clamped_through_a_view(x, 500))
    with pytest.raises(ValueError, match=r"other results .* with large observations"):
        compile_policy(far, OBSERVATIONS, required=True)
    small = Player(lambda own, x: x[:, :1] * 0 + clamped_through_a_view(own.bias[None], 0.05))
    nn.init.zeros_(small.bias)
    with pytest.raises(ValueError, match=r"other results .* with other weights"):
        compile_policy(small, OBSERVATIONS, required=True)


def squashed(player, x):
    normal = Normal(player.scores(x), 1.0)
    actions = (draws := normal.rsample()).tanh()
    return actions, normal.log_prob(draws) - torch.log(1 - actions**2 + 1e-6)


def buttons(player, x):
    pressed = Bernoulli(logits=player.scores(x))
    return (actions := pressed.sample()), pressed.log_prob(actions)


def test_rounding_that_the_module_magnifies_is_no_disagreement():
    actions, log_probs = compile_policy(Player(squashed), OBSERVATIONS, required=True)(OBSERVATIONS)
    assert abs(actions).max() < 1 and np.isfinite(log_probs).all()


def test_tanh_and_sigmoid_keep_to_their_ranges():
    policy = compile_policy(Player(lambda _, x: (x.tanh(), x.sigmoid())), OBSERVATIONS)
    tanh, sigmoid = policy(np.linspace(-20, 20, 400_000).reshape(-1, 4))
    assert (tanh.min(), tanh.max(), sigmoid.max()) == (-1, 1, 1) and sigmoid.min() >= 0


def test_a_sure_button_has_a_log_probability_of_zero():
    policy = compile_policy(Player(buttons), OBSERVATIONS, required=True)
    np.testing.assert_allclose(policy(1e5 * OBSERVATIONS)[1], 0, atol=1e-6)


def branching(player, x):
    return player.scores(x if x.sum() > 0 else -x)


@pytest.mark.filterwarnings("ignore:The policy cannot be compiled")
@pytest.mark.parametrize("how", [lambda player, x: player.scores(x).argmax(1), branching])
def test_nan_weights_are_an_error_and_the_old_ones_stay(how):
    policy = compile_policy(player := Player(how), OBSERVATIONS)
    before = policy(OBSERVATIONS)
    with pytest.raises(ValueError, match="'bias' holds NaN"):
        policy.set_weights(player.state_dict() | {"bias": np.array([0, np.nan])})
    assert_same(policy(OBSERVATIONS), before)


@sampled("how", [explore, buttons], [explore])
def test_a_draw_from_nan_is_an_error(how):
    policy = compile_policy(Player(how), OBSERVATIONS, required=True)
    with pytest.raises(ValueError, match="probabilities that are NaN"):
        policy(np.float32([[0, 0, 0, 0], [0, np.nan, 0, 0]]))


def test_uniform_noise_is_never_rounded_up_to_one():
    class Highest:
        def random(self, shape):
            return np.full(shape, 1 - 2.0**-53)

    assert Noise("random", 1).draw(1, Highest()).item() == 1 - 2.0**-24


@pytest.mark.parametrize("extra", [None, threading.Lock()], ids=["plain", "with a lock"])
def test_a_policy_that_plays_in_torch_has_its_own_weights(extra):
    player = Player(branching)
    player.norm.extra = extra
    before = TorchPolicy(player)(OBSERVATIONS)
    with pytest.warns(UserWarning, match="It plays in torch"):
        policy = compile_policy(player.forward, OBSERVATIONS)
    policy.set_weights({name: 0 * each for name, each in player.state_dict().items()})
    assert not policy(OBSERVATIONS).any()
    assert_same(TorchPolicy(player)(OBSERVATIONS), before)


def test_an_exporter_that_fails_prints_nothing(capfd):
    with pytest.raises(ValueError, match="cannot be compiled"):
        compile_policy(Player(lambda _, x: x.float()), np.ones((2, 4), np.uint16), required=True)
    print("heard")
    assert capfd.readouterr() == ("heard\n", "")


def test_the_same_program_runs_where_it_cannot_be_compiled():
    with pytest.warns(UserWarning, match=r"test_compile.py, line \d+, .* It plays in torch"):
        policy = compile_policy(Player(branching), OBSERVATIONS)
    other = Player(branching)
    policy.set_weights(to_numpy(other.state_dict()))
    for observations in (OBSERVATIONS, -OBSERVATIONS):
        assert_same(policy(observations), TorchPolicy(other)(observations))


def test_weights_of_another_module_are_refused_and_the_old_ones_stay():
    player = Player(Player.scores)
    policy = compile_policy(player, OBSERVATIONS)
    before = policy(OBSERVATIONS)
    with pytest.raises(ValueError, match=r"'bias' is \(3,\) in these weights, and \(2,\)"):
        policy.set_weights(player.state_dict() | {"bias": torch.zeros(3)})
    with pytest.raises(TypeError, match=r"state_dict\(\), not a Player"):
        policy.set_weights(player)
    assert_same(policy(OBSERVATIONS), before)


def test_compiling_leaves_the_module_and_the_generators_alone():
    def everything():
        weights = {name: each.numpy().copy() for name, each in player.state_dict().items()}
        return weights, torch.get_rng_state().numpy(), np.random.get_state()[1:3]

    player = Player(explore)
    before = everything()
    compile_policy(player, OBSERVATIONS, required=True)
    assert_same(everything(), before)


def test_a_recurrent_policy_gives_a_samplers_rollout():
    class Counter(nn.Linear):
        def initial_state(self, rows):
            return torch.full((rows, 1), 2.0)

        def forward(self, observations, state):
            return (state[:, 0] % 3 == 0).long(), state + 1

    rollouts, counter = [], Counter(1, 1)
    for policy in (TorchPolicy(counter), compile_policy(counter, OBSERVATIONS, required=True)):
        with vecenv.make("CartPole-v1", 2, num_workers=0) as envs:
            rollouts.append(Sampler(envs, policy, seed=0).steps(60))
    assert rollouts[0].terminated.any()
    assert_same(*[(each.observations, each.actions) for each in rollouts])


def test_workers_repeat_their_draws_take_weights_and_import_no_torch():
    player = Player(explore)
    policy, played = compile_policy(player, OBSERVATIONS, required=True), []
    with vecenv.make("CartPole-v1", 4, num_workers=1) as envs:
        for seed in (0, 0, 1):
            sampler = WorkerSampler(envs, policy, seed=seed)
            sampler.resume(envs.reset(seed=0)[0])
            played.append(sampler.steps(20).actions)
        assert np.array_equal(played[0], played[1]) and not np.array_equal(played[0], played[2])
        sampler.set_weights(to_numpy(player.state_dict()) | {"bias": np.array([-50, 50])})
        assert sampler.steps(20).actions.all()
        envs.set_attr("has_torch", lambda: "torch" in sys.modules)
        assert not any(envs.call("has_torch"))


def test_a_callback_of_the_garbage_collector_is_not_taken_for_the_policys_clock():
    class Littering(torch.nn.Linear):
        def forward(self, observations):
            [[] for _ in range(2000)]
            return super().forward(observations).argmax(1)

    gc.callbacks.append(callback := lambda *_: time.perf_counter())
    try:
        assert compile_policy(Littering(3, 2), np.zeros((2, 3), np.float32), required=True)
    finally:
        gc.callbacks.remove(callback)
