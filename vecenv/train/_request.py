"""What a user asked for: as the objects themselves, and as the names that a run can store."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vecenv._base import literals, names
from vecenv.train._fingerprint import fingerprint
from vecenv.train._wrappers import STANDARD_ATARI


class BuiltDoom(NamedTuple):
    """The Doom game that a factory has turned out to build."""

    name: str
    """As "doom/<scenario>"."""
    is_match: bool
    skips_frames: bool


@dataclass(frozen=True)
class RunRequest:
    """Whatever has no name or literal is described in angle brackets, and must be given again."""

    env: str
    kwargs: dict[str, str] = field(default_factory=dict)
    """Each value as a literal."""
    wrappers: list[str] = field(default_factory=list)
    overrides: dict[str, Any] = field(default_factory=dict)
    network: str = ""
    init: str = ""
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Of what is described in angle brackets. Earlier runs have none."""
    built_doom: BuiltDoom | None = None
    """It only chooses the presets of a new run, and is not stored."""

    @property
    def is_doom(self) -> bool:
        return names.is_doom(self.env) or "vecenv/Doom" in self.env or bool(self.built_doom)

    @property
    def is_bundled_doom(self) -> bool:
        """With nothing of the user's own in it or around it."""
        is_named = self.env.startswith("doom/") and not self.env.lower().endswith(".cfg")
        return is_named and not (self.wrappers or self.kwargs)

    @property
    def is_match(self) -> bool:
        if self.built_doom:
            return self.built_doom.is_match
        return self.is_doom and "players" in self.kwargs

    @property
    def is_plain_atari(self) -> bool:
        """An Atari game whose frames the user has not begun to prepare."""
        if names.is_standard_atari(self.env):
            return True
        usual = {name: literals.to_text(value) for name, value in STANDARD_ATARI.items()}
        has_own_frames = any(self.kwargs.get(name, text) != text for name, text in usual.items())
        return not (self.wrappers or has_own_frames) and names.is_atari(self.env)

    def differences_from(self, other: "RunRequest") -> dict[str, str]:
        here, there = self._flat(), other._flat()
        return {
            name: f"{there.get(name, 'not given')} there and {here.get(name, 'not given')} here"
            for name in there | here
            if there.get(name) != here.get(name)
        }

    def changed_contents(self, other: "RunRequest") -> list[str]:
        """The arguments that are described alike, but hold other code or values."""
        theirs = other.fingerprints
        return [name for name, own in self.fingerprints.items() if theirs.get(name, own) != own]

    def _flat(self) -> dict[str, Any]:
        kwargs = {f"the env's {name}": value for name, value in self.kwargs.items()}
        parts = {"ENV": self.env, "--wrapper": self.wrappers, "--network": self.network}
        named = {name: value for name, value in (parts | {"--init": self.init}).items() if value}
        return named | kwargs | self.overrides


@dataclass(frozen=True)
class EnvSource:
    """What `vecenv.make` builds a run's envs from."""

    env: Any
    kwargs: dict[str, Any]
    wrappers: list[Any]

    @staticmethod
    def of(env: Any, kwargs: Mapping[str, Any] | None, wrappers: Iterable[Any]) -> "EnvSource":
        """The env and each wrapper may be given by name."""
        if callable(wrappers) or isinstance(wrappers, str):
            raise TypeError(f"wrappers must be a list. Pass [{wrappers!r}].")
        return EnvSource(
            names.resolve_env(env) if isinstance(env, str) else env,
            dict(kwargs or {}),
            [names.resolve_wrapper(each) if isinstance(each, str) else each for each in wrappers],
        )

    @staticmethod
    def stored_in(
        request: RunRequest,
        env: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        wrappers: Iterable[Any] | None = None,
    ) -> "EnvSource":
        """`env` and `wrappers` take the place of the request's, and `kwargs` come on top."""
        texts = {name: text for name, text in request.kwargs.items() if name not in (kwargs or {})}
        needed = {
            "env=": [request.env] * (env is None),
            "wrappers=": request.wrappers * (wrappers is None),
            **{f"env_kwargs={{{name!r}: ...}}": [text] for name, text in texts.items()},
        }
        for keyword, stored in needed.items():
            if nameless := [text for text in stored if text.startswith("<")]:
                raise ValueError(
                    f"This run was given {nameless[0]}, which has no importable name. From "
                    f"Python, pass it again as {keyword} to vecenv.train.load_envs."
                )
        return EnvSource.of(
            request.env if env is None else env,
            literals.parsed(texts) | dict(kwargs or {}),
            request.wrappers if wrappers is None else wrappers,
        )


def name_of(value: Any) -> str:
    """Of an env, a wrapper or a network."""
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        is_file = text.lower().endswith(".cfg") and os.path.isfile(text)
        return os.path.abspath(text) if is_file else text
    inner = getattr(value, "func", value)
    described = getattr(inner, "__name__", getattr(inner, "id", type(inner).__name__))
    return names.importable_name(value) or f"<{described.strip('<>')}>"


def fingerprints_of(
    env: Any, kwargs: Mapping[str, Any], wrappers: Iterable[Any], network: Any
) -> dict[str, str]:
    named = {"env": env, **{f"wrappers[{at}]": each for at, each in enumerate(wrappers)}}
    named |= {} if network is None else {"network": network}
    nameless = {key: value for key, value in named.items() if name_of(value).startswith("<")}
    for key, text in texts_of(kwargs).items():
        if text.startswith("<"):
            nameless[f"env_kwargs[{key!r}]"] = kwargs[key]
    # A network's first weights may be chance, and a resume replaces them.
    return {key: fingerprint(value, weights=key != "network") for key, value in nameless.items()}


def texts_of(kwargs: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: literals.to_text(os.fspath(value) if isinstance(value, os.PathLike) else value)
        or f"<{type(value).__name__}>"
        for name, value in kwargs.items()
    }
