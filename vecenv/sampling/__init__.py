"""From a policy and envs to rollouts, episodes and scores."""

from vecenv.sampling._episode import Episode, group_by_env
from vecenv.sampling._policy import PolicyOutput

__all__ = ["Episode", "PolicyOutput", "group_by_env"]
