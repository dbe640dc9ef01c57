"""From a policy and envs to rollouts, episodes and scores."""

from vecenv.sampling._env_loop import EnvLoop
from vecenv.sampling._episode import Episode, group_by_env
from vecenv.sampling._policy import PolicyOutput
from vecenv.sampling._single import rollout

__all__ = ["EnvLoop", "Episode", "PolicyOutput", "group_by_env", "rollout"]
