"""Checkpoint files: the journal's records, and enough about the envs to refuse the wrong ones."""

from typing import Any

from vecenv._base.archive import read_archive, write_archive
from vecenv._base.errors import VecEnvError
from vecenv._engine.crew.base import name_envs
from vecenv._engine.protocol.leaves import Tree
from vecenv._engine.protocol.messages import EnvRecord, History

_KIND = "checkpoint"
_VERSION = 1


def describe_space(tree: Tree) -> list[str]:
    """Stable across processes and versions, which a space's `repr` is not."""
    return [
        f"{leaf.label('')}{type(leaf.space).__name__} {leaf.space.shape} {leaf.space.dtype}"
        for leaf in tree.leaves
    ]


def write_checkpoint(path: Any, identity: dict[str, Any], records: list[EnvRecord]) -> None:
    lost = [r.env_id for r in records if r.history and not r.history.replayable]
    if lost:
        raise VecEnvError(
            f"Cannot save {path}: the current episode of {name_envs(lost)} outgrew the journal or "
            "could not be reproduced after a restart. Save again once it has ended.",
            lost,
        )
    envs = [_to_fields(record) for record in records]
    write_archive(path, _KIND, _VERSION, {"identity": identity, "envs": envs})


def read_checkpoint(path: Any, identity: dict[str, Any]) -> list[EnvRecord]:
    content = read_archive(path, _KIND, _VERSION)
    try:
        differences = [
            f"{name} is {content['identity'][name]!r} there and {value!r} here"
            for name, value in identity.items()
            if content["identity"][name] != value
        ]
        records = [_from_fields(env_id, fields) for env_id, fields in enumerate(content["envs"])]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Use an earlier copy.") from None
    if differences:
        raise ValueError(
            f"{path} was saved from other envs: {'; '.join(differences)}. "
            "Make these envs as the saved ones were made."
        )
    return records


def _to_fields(record: EnvRecord) -> dict[str, Any]:
    history = record.history
    return {
        "root_seed": record.root_seed,
        "next_episode": record.next_episode,
        "task": record.task,
        "attributes": [_named(attribute) for attribute in record.attributes],
        "episode": history
        and {
            "seed": history.seed,
            "generator": history.generator,
            "options": history.options,
            "events": [_named(e) if isinstance(e, tuple) else e for e in history.events],
            "finished": history.finished,
            "observation": history.observation,
            "return": history.total,
            "length": history.length,
        },
    }


def _from_fields(env_id: int, fields: dict[str, Any]) -> EnvRecord:
    episode = fields["episode"]
    history = episode and History(
        episode["seed"],
        episode["generator"],
        episode["options"],
        [_unnamed(event) if isinstance(event, dict) else event for event in episode["events"]],
        finished=episode["finished"],
        observation=episode["observation"],
        total=episode["return"],
        length=episode["length"],
    )
    attributes = [_unnamed(attribute) for attribute in fields["attributes"]]
    return EnvRecord(
        env_id, fields["root_seed"], fields["next_episode"], fields["task"], attributes, history
    )


def _named(attribute: tuple[Any, ...]) -> dict[str, Any]:
    """Keyed by its name, so that a value which cannot be saved is refused by that name."""
    name, value, outermost = attribute
    return {name: (value, outermost)}


def _unnamed(fields: dict[str, Any]) -> tuple[str, Any, bool]:
    ((name, (value, outermost)),) = fields.items()
    return name, value, outermost
