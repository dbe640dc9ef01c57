"""Going back in time, in a worker. Other packages know only these names."""

from vecenv._engine.worker.recovery.diagnosis import foreseen_doubt as foreseen_doubt
from vecenv._engine.worker.recovery.envs import EnvRecovery as EnvRecovery
from vecenv._engine.worker.recovery.state.version_2 import (
    UNSEEN_BY_VERSION_2 as UNSEEN_BY_VERSION_2,
)
