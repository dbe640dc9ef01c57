"""Going back in time, in the user's process. The rest of the pool knows only `Recovery`."""

from vecenv._engine.pool.recovery.recovery import Recovery as Recovery
from vecenv._engine.pool.recovery.snapshot import Snapshot as Snapshot
