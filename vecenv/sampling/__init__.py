"""From a policy and envs to rollouts, episodes and scores."""

from vecenv._rollouts.policy import PolicyOutput
from vecenv._rollouts.rollout import Minibatch, Rollout, SequenceBatch
from vecenv.sampling._common import SamplerTimes
from vecenv.sampling._episode import Episode, group_by_env
from vecenv.sampling._evaluate import Evaluation, evaluate
from vecenv.sampling._sampler import Sampler
from vecenv.sampling._single import EnvLoop, rollout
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
