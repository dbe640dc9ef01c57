"""Calling a policy and filling a rollout, wherever the policy runs."""
