"""From a policy and envs to rollouts, episodes and scores."""

from vecenv._rollouts.policy import PolicyOutput
from vecenv._rollouts.rollout import Minibatch, Rollout, SequenceBatch
from vecenv.sampling._env_loop import EnvLoop
from vecenv.sampling._episode import Episode, group_by_env
from vecenv.sampling._evaluate import Evaluation, evaluate
from vecenv.sampling._sampler import Sampler
from vecenv.sampling._single import rollout
from vecenv.sampling._times import SamplerTimes
from vecenv.sampling._worker_sampler import WorkerSampler

__all__ = [
    "EnvLoop",
    "Episode",
    "Evaluation",
    "Minibatch",
    "PolicyOutput",
    "Rollout",
    "Sampler",
    "SamplerTimes",
    "SequenceBatch",
    "WorkerSampler",
    "evaluate",
    "group_by_env",
    "rollout",
]
