"""Going back in time, in a worker. Other packages know only these names."""

from vecenv._engine.worker.recovery.diagnosis import foreseen_doubt as foreseen_doubt
from vecenv._engine.worker.recovery.envs import EnvRecovery as EnvRecovery
from vecenv._engine.worker.recovery.outside import ForkFailed as ForkFailed
from vecenv._engine.worker.recovery.outside import Outside as Outside
from vecenv._engine.worker.recovery.outside import ProcessHost as ProcessHost
from vecenv._engine.worker.recovery.shared import SharedState as SharedState

# For migrations.
from vecenv._engine.worker.recovery.state import digests as digests
from vecenv._engine.worker.recovery.state import plain as plain
from vecenv._engine.worker.recovery.state.attributes import Attributes as Attributes
from vecenv._engine.worker.recovery.state.unflatten import Unflattener as Unflattener
