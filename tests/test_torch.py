import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from tests.envs import Counter, Frames, Random, cartpole, factories, play
from tests.support import assert_same
from vecenv import VecEnv
from vecenv._core.pickling import dumps_for_cpu
from vecenv.sampling import PolicyOutput, Sampler, evaluate
from vecenv.torch import TorchPolicy, TorchVecEnv, to_numpy, to_torch


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 2)
        self.act = torch.nn.Tanh()

    def forward(self, observations):
        scores = self.act(self.linear(observations))
        assert not scores.requires_grad
        return PolicyOutput(scores.argmax(1), {"scores": scores})


def test_conversion_shares_memory_and_keeps_structure():
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    value = {"pair": (array, [array.T]), "word": "hi", "names": np.array(["a"]), "n": 1}
    tensors = to_torch(value)
    assert tensors["pair"][0].data_ptr() == tensors["pair"][1][0].data_ptr() == array.ctypes.data
    assert_same(to_numpy(tensors), value)
    assert np.shares_memory(to_numpy(tensors)["pair"][0], array)


@pytest.mark.filterwarnings("error")
def test_arrays_that_torch_cannot_share_are_copied():
    array = np.arange(3)
    assert to_torch(array[::-1]).tolist() == [2, 1, 0]
    array.flags.writeable = False
    to_torch(array).zero_()
    assert array.tolist() == [0, 1, 2]


def test_tensors_with_gradients_or_in_bfloat16_become_arrays():
    assert_same(to_numpy(torch.ones(2, requires_grad=True)), np.ones(2, np.float32))
    assert_same(to_numpy(torch.ones(2, dtype=torch.bfloat16)), np.ones(2, np.float32))


def test_results_are_the_engines_own_as_tensors():
    space = spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Tuple([spaces.Discrete(3)]))
    made = factories(Random, 3, observation_space=space)
    with VecEnv(made, num_workers=0, autoreset_mode="SameStep") as envs:
        expected = play(envs, 20)
        envs.action_space.seed(0)
        wrapped = TorchVecEnv(envs)
        results = [wrapped.reset(seed=0)]
        results += [wrapped.step(torch.tensor(envs.action_space.sample())) for _ in range(20)]
    finals = [final for *_, infos in results for final in infos.get("final_obs", ()) if final]
    assert finals and all(isinstance(final["a"], torch.Tensor) for final in finals)
    assert [part.dtype for part in results[1][1:4]] == [torch.float64, torch.bool, torch.bool]
    for result, plain in zip(results, expected, strict=True):
        assert_same(to_numpy(result[:-1]), plain[:-1])


def test_large_observations_are_not_copied_and_are_safe_to_keep():
    with TorchVecEnv(VecEnv([Frames] * 2, num_workers=1)) as envs:
        envs.reset()
        step, arrays = envs.env.step, []

        def watched_step(actions):
            result = step(actions)
            arrays.append((result[0]["screen"].ctypes.data, result[0]["screen"].flags.owndata))
            return result

        envs.env.step = watched_step
        # Only a view of each tensor is kept, and more of them than there are shared batches.
        kept = [envs.step(torch.zeros(2, dtype=int))[0]["screen"][0] for _ in range(12)]
    assert not arrays[0][1]
    assert [screen.data_ptr() for screen in kept] == [address for address, _ in arrays]
    assert [screen.unique().tolist() for screen in kept] == [[clock] for clock in range(1, 13)]


def test_everything_arrives_on_the_chosen_device():
    with TorchVecEnv(VecEnv([Counter] * 2, num_workers=0), "meta") as envs:
        envs.reset()
        *arrays, infos = envs.step([0, 0])
    assert {tensor.device.type for tensor in (*arrays, *infos.values())} == {"meta"}
    assert TorchPolicy(lambda seen: seen.device.type, "meta")(np.zeros(2)) == "meta"


def test_send_recv_and_reset_masks_take_tensors():
    with TorchVecEnv(VecEnv([Counter] * 3, num_workers=0)) as envs:
        envs.reset()
        envs.send(torch.tensor([0]), torch.tensor([2]))
        observations, *_, env_ids = envs.recv()
        assert torch.equal(observations, torch.ones(1, 2)) and env_ids.tolist() == [2]
        observations, _ = envs.reset(options={"reset_mask": torch.tensor([True, False, False])})
        assert observations.tolist() == [[2, 0], [1, 0], [1, 1]]
    with pytest.raises(TypeError, match="SyncVectorEnv has no send and recv"):
        TorchVecEnv(SyncVectorEnv([Counter])).recv()


def test_a_module_is_a_policy_even_with_a_layer_named_act():
    network = Network()
    policy = pickle.loads(pickle.dumps(TorchPolicy(network)))
    rollout = Sampler(SyncVectorEnv([cartpole] * 2), policy, seed=0).steps(30)
    with torch.no_grad():
        scores = network(torch.from_numpy(rollout.observations[-1])).extras["scores"].numpy()
    assert_same(rollout.extras["scores"][-1], scores)
    assert_same(rollout.actions, rollout.extras["scores"].argmax(-1))
    critic = TorchPolicy(torch.nn.Linear(4, 1))
    assert (rollout.returns(bootstrap=critic)[-1] != rollout.returns()[-1]).any()


def test_a_module_with_memory_gets_tensors():
    class Recurrent(torch.nn.Module):
        def act(self, observations, env_ids, episode_starts):
            return env_ids + 10 * episode_starts.long()

    rollout = Sampler(SyncVectorEnv([Counter] * 2), TorchPolicy(Recurrent())).steps(2)
    assert rollout.actions.tolist() == [[10, 11], [0, 1]]


def test_samplers_refuse_envs_that_give_tensors():
    envs = TorchVecEnv(SyncVectorEnv([cartpole]))
    with pytest.raises(TypeError, match="TorchPolicy"):
        Sampler(envs, Network()).steps(1)
    with pytest.raises(TypeError, match="TorchPolicy"):
        evaluate(envs, Network(), 1)


def test_a_dropped_wrapper_leaves_the_envs_open():
    with VecEnv([cartpole], num_workers=0) as envs:
        TorchVecEnv(envs)
        assert not envs.closed


def test_policies_and_weights_reach_workers_as_cpu_tensors():
    network = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    network[1].weight = network[0].weight
    extras = {"half": torch.ones(2, dtype=torch.bfloat16), "count": torch.tensor(3)}
    policy, copies = pickle.loads(dumps_for_cpu((TorchPolicy(network, "cuda"), extras)))
    assert policy.device.type == "cpu"
    assert policy.policy[1].weight is policy.policy[0].weight
    assert policy.policy[0].weight.requires_grad
    torch.testing.assert_close(policy.policy.state_dict(), network.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(copies, extras, rtol=0, atol=0)


def test_a_scripts_function_may_use_torchs_backends():
    copy = pickle.loads(dumps_for_cpu(lambda: torch.backends.cudnn))
    assert copy() is torch.backends.cudnn
