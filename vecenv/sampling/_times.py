"""Where a sampler's time goes."""

from dataclasses import dataclass


@dataclass
class SamplerTimes:
    """Seconds spent sampling so far.

    With overlap, `env` is only the time spent waiting. A `WorkerSampler` has its workers' mean.
    """

    policy: float = 0.0
    env: float = 0.0
    total: float = 0.0

    @property
    def bookkeeping(self) -> float:
        return self.total - self.policy - self.env

    def __str__(self) -> str:
        parts = {"policy": self.policy, "env": self.env, "bookkeeping": self.bookkeeping}
        return ", ".join(
            f"{name} {seconds:.2f} s ({seconds / (self.total or 1):.0%})"
            for name, seconds in parts.items()
        )
