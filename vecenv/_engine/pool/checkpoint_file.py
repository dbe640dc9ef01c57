"""Checkpoint files: the journal's records, and enough about the envs to refuse the wrong ones."""

from typing import Any

import numpy as np

from vecenv._base.archive import read_archive, write_archive
from vecenv._base.checks import whole_number
from vecenv._base.errors import VecEnvError, name_envs, reraise_interrupt
from vecenv._data.layout import Layout
from vecenv._data.records import Attribute, EnvRecord, History
from vecenv._data.trees import Tree, object_column
from vecenv._engine.pool.settings import Settings

_KIND = "checkpoint"
_VERSION = 1


class CheckpointFile:
    def __init__(self, env_name: str, layout: Layout, actions: Tree, settings: Settings) -> None:
        self._layout, self._actions = layout, actions
        self._identity = {
            "env": env_name,
            "num_envs": layout.num_envs,
            "observation_space": _describe(layout.tree),
            "action_space": _describe(actions),
            **settings.that_decide_results(),
        }

    def write(self, path: Any, records: list[EnvRecord]) -> None:
        if lost := [r.env_id for r in records if r.history and not r.history.replayable]:
            raise VecEnvError(
                f"Cannot save {path}: the current episode of {name_envs(lost)} outgrew the journal "
                "or could not be reproduced after a restart. Save again once it has ended.",
                lost,
            )
        envs = [_to_fields(record) for record in records]
        write_archive(path, _KIND, _VERSION, {"identity": self._identity, "envs": envs})

    def read(self, path: Any) -> list[EnvRecord]:
        content = read_archive(path, _KIND, _VERSION)
        try:
            differences = [
                f"{name} is {content['identity'][name]!r} there and {value!r} here"
                for name, value in self._identity.items()
                if content["identity"][name] != value
            ]
            if not differences:
                envs = zip(range(self._layout.num_envs), content["envs"], strict=True)
                return [self._record(env_id, fields) for env_id, fields in envs]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            reraise_interrupt(error)
            raise ValueError(f"{path} is damaged ({error!r}). Use an earlier copy.") from None
        raise ValueError(
            f"{path} was saved from other envs: {'; '.join(differences)}. "
            "Make these envs as the saved ones were made."
        )

    def _record(self, env_id: int, fields: dict[str, Any]) -> EnvRecord:
        episode, root_seed = fields["episode"], fields["root_seed"]
        for leaf, part in zip(self._layout.tree.leaves, episode["observation"], strict=True):
            if leaf.fixed:
                _check_numbers("observation", part, leaf.shape)
        _check_numbers("return", episode["return"], self._layout.reward_shape)
        history = History(
            episode["seed"],
            episode["generator"],
            episode["options"],
            [_unnamed(e) if isinstance(e, dict) else self._run(e) for e in episode["events"]],
            finished=episode["finished"],
            observation=episode["observation"],
            total_reward=episode["return"],
            length=whole_number("length", episode["length"], 0),
        )
        return EnvRecord(
            env_id,
            None if root_seed is None else whole_number("root_seed", root_seed, 0),
            whole_number("next_episode", fields["next_episode"], 0),
            fields["task"],
            [_unnamed(attribute) for attribute in fields["attributes"]],
            history,
        )

    def _run(self, columns: list[Any]) -> list[np.ndarray]:
        run = []
        for leaf, column in zip(self._actions.leaves, columns, strict=True):
            if leaf.fixed:
                _check_numbers("actions", column, (len(columns[0]), *leaf.shape))
            run.append(np.asarray(column) if leaf.fixed else object_column(column))
        return run


def _describe(tree: Tree) -> list[str]:
    """Stable across processes and versions, which a space's `repr` is not."""
    return [
        f"{leaf.label('')}{type(leaf.space).__name__} {leaf.space.shape} {leaf.space.dtype}"
        for leaf in tree.leaves
    ]


def _check_numbers(name: str, value: Any, shape: tuple[int, ...]) -> None:
    if np.shape(value) != shape or np.asarray(value).dtype.kind not in "biuf":
        raise ValueError(f"{name} must be numbers of shape {shape}")


def _to_fields(record: EnvRecord) -> dict[str, Any]:
    history = record.history
    assert history is not None
    return {
        "root_seed": record.root_seed,
        "next_episode": record.next_episode,
        "task": record.task,
        "attributes": [_named(attribute) for attribute in record.attributes],
        "episode": {
            "seed": history.seed,
            "generator": history.generator,
            "options": history.options,
            "events": [
                _named(event)
                if isinstance(event, Attribute)
                else [list(column) if column.dtype.hasobject else column for column in event]
                for event in history.events
            ],
            "finished": history.finished,
            "observation": history.observation,
            "return": history.total_reward,
            "length": history.length,
        },
    }


def _named(attribute: Attribute) -> dict[str, Any]:
    """Keyed by its name, so that a value which cannot be saved is refused by that name."""
    return {attribute.name: (attribute.value, attribute.outermost)}


def _unnamed(fields: dict[str, Any]) -> Attribute:
    ((name, (value, outermost)),) = fields.items()
    return Attribute(name, value, outermost)
