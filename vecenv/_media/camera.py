"""A vector env's tiled pictures: one after each step, or for Doom one of each tic."""

from typing import Any

from vecenv._media.encoder import playback_fps
from vecenv._media.tiling import Image, tile_images

_TICS_PER_SECOND = 35.0


class Camera:
    """`every_tic` has an effect only on Doom envs that have a `render_resolution`."""

    def __init__(self, envs: Any, every_tic: bool) -> None:
        self._envs = engine = envs.unwrapped
        self._shows_tics = (
            every_tic
            and hasattr(engine, "call_envs")
            and all(engine.call("has_wrapper_attr", "_render_tics"))
            and all(engine.get_attr("render_resolution"))
        )
        self._filmed: list[int] = []
        """The envs that are keeping the pictures of their tics."""
        self.fps = playback_fps(envs.metadata, getattr(engine, "frame_skip", 1))
        """At which the pictures play in real time."""
        if self._shows_tics:
            self.fps = _TICS_PER_SECOND

    def pictures(self, env_ids: list[int]) -> list[Image]:
        """What has happened since the last call."""
        if self._shows_tics:
            self._filmed = env_ids
            by_env = self._envs.call_envs(env_ids, "_render_tics", True)
            # An env whose episode has ended keeps its last picture for the rest of the step.
            return [
                tile_images([own[min(tic, len(own) - 1)] for own in by_env])
                for tic in range(max(map(len, by_env)))
            ]
        if hasattr(self._envs, "render_tiled"):
            return [self._envs.render_tiled(env_ids)]
        frames = self._envs.render()
        return [tile_images(frames[env_id] for env_id in env_ids)]

    def pause(self) -> None:
        if self._filmed:
            self._envs.call_envs(self._filmed, "_render_tics", False)
            self._filmed = []
