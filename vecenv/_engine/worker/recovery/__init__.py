"""Going back in time, in a worker. Other packages know only these two names."""

from vecenv._engine.worker.recovery.diagnosis import foreseen_doubt as foreseen_doubt
from vecenv._engine.worker.recovery.envs import EnvRecovery as EnvRecovery
