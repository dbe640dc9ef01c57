"""Telling a lost node from Ray's other errors, and saying what to do about those."""

import contextlib
from collections.abc import Iterator

from ray import exceptions

from vecenv._base.errors import VecEnvError, WorkerCrash, name_envs
from vecenv.cluster._nodes import Placement
from vecenv.cluster._runtime import check_connected

_DEATHS = (
    exceptions.RayActorError,
    exceptions.NodeDiedError,
    exceptions.WorkerCrashedError,
    exceptions.OutOfMemoryError,  # Ray's memory monitor killed the actor.
)
_NO_ROOM = (exceptions.ObjectStoreFullError, exceptions.OutOfDiskError)


class NodeLost(WorkerCrash):
    """An actor or its node died. No other error of Ray's may spend a restart."""


@contextlib.contextmanager
def explaining(place: Placement) -> Iterator[None]:
    """For `.remote` and `ray.get` of `place`'s actor, which store and fetch."""
    check_connected()
    try:
        yield
    except exceptions.RayError as error:
        raise _explained(error, place) from error


def _explained(error: exceptions.RayError, place: Placement) -> BaseException:
    # A task's error also has the type of its cause, which may be some other actor's death.
    in_task = isinstance(error, exceptions.RayTaskError)
    cause: BaseException = error.cause if isinstance(error, exceptions.RayTaskError) else error
    kind, env_ids = type(cause).__name__, place.env_ids
    if not in_task:
        # A large reply waits in its node's store, and dies with the node.
        reply_lost = isinstance(error, exceptions.ObjectLostError)
        if isinstance(error, _DEATHS) or (reply_lost and not place.node.answers()):
            message = f"Ray node {place}, which ran {name_envs(env_ids)}, was lost ({kind})."
            return NodeLost(message, env_ids)
    where = f" in a call to node {place}"
    if isinstance(cause, _NO_ROOM):
        return VecEnvError(
            f"Ray's object store is full ({kind}){where}. Free what `ray memory` lists or the disk "
            "that it spills to, start Ray with more object_store_memory, or send less at a time.",
            env_ids,
        )
    if isinstance(cause, exceptions.RayError):
        return VecEnvError(
            f"Ray raised {kind}{where}: {cause}\nRay's logs, in session_latest/logs of its "
            "temporary folder, say more. Mend that, then reset the envs.",
            env_ids,
        )
    cause.add_note(f"Raised by vecenv's actor{where}. Mend that, then reset the envs.")
    return cause
