"""The worker's side of recovery: taking envs' state, replaying them, and trying snapshots."""
