import dataclasses
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from tests.envs import Counter, Random
from tests.sampling.support import NESTED, Recalling, inline, zeros
from tests.support import assert_same
from vecenv.sampling import Episode, Sampler, rollout

SAVED = Path(__file__).with_name("counter-format-1.episode")


def rewritten(path, change):
    """A copy of the saved episode, after `change` has edited its members."""
    with zipfile.ZipFile(SAVED) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["content.json"] = json.loads(members["content.json"])
    change(members)
    members["content.json"] = json.dumps(members["content.json"])
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


@pytest.mark.parametrize(
    "space",
    [
        NESTED,
        spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2)),
        spaces.Sequence(spaces.Discrete(3)),
        spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (1,), np.float16)]),
    ],
    ids=lambda space: type(space).__name__,
)
def test_episodes_come_back_as_they_were_saved(space, tmp_path):
    with inline([lambda: Random(space)] * 2) as envs:
        episodes = Sampler(envs, lambda seen: [0, 1], seed=0).episodes(4, attributes="scale")
    for episode in episodes:
        episode.save(tmp_path / "new folder" / "é.episode")
        assert_same(vars(Episode.load(tmp_path / "new folder" / "é.episode")), vars(episode))


def test_format_1_still_loads():
    episode = Episode.load(str(SAVED))
    assert episode.observations.tolist() == [[1, 0], [1, 1], [1, 2], [1, 3]]
    env = Counter(render_mode="rgb_array")
    assert_same(vars(episode), vars(rollout(env, Recalling(1), seed=7, frames=True)))


def test_a_cut_or_flipped_file_is_refused_by_name_or_loads_unharmed(tmp_path):
    path, data, expected = tmp_path / "hurt.episode", SAVED.read_bytes(), vars(Episode.load(SAVED))
    for size in range(0, len(data), 97):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"hurt\.episode is cut short"):
            Episode.load(path)
    for at in range(0, len(data), 11):
        path.write_bytes(data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :])
        try:
            loaded = Episode.load(path)
        except ValueError as error:
            assert "hurt.episode is cut short, damaged" in str(error)
        else:
            assert_same(vars(loaded), expected)


def pickled_array():
    file = io.BytesIO()
    np.save(file, np.array([{}]), allow_pickle=True)
    return file.getvalue()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda members: members["content.json"].update(version=2), "newer format version 2"),
        (lambda members: members["content.json"].update(format="vecenv checkpoint"), "checkpoint"),
        (lambda members: members["content.json"]["content"].pop("rewards"), "'rewards'"),
        (lambda members: members.pop("1.npy"), "damaged"),
        (lambda members: members.update({"0.npy": pickled_array()}), "damaged"),
    ],
)
def test_other_files_are_refused(change, message, tmp_path):
    with pytest.raises(ValueError, match=rf"other\.episode.*{message}"):
        Episode.load(rewritten(tmp_path / "other.episode", change))


def test_what_does_not_fit_is_named_and_the_earlier_file_stays(tmp_path):
    path, episode = tmp_path / "kept.episode", rollout(Counter(), zeros)
    episode.save(path)
    with pytest.raises(TypeError, match=r"reset_info\['tags'\], a set"):
        dataclasses.replace(episode, reset_info={"tags": {1}}).save(path)
    assert_same(vars(Episode.load(path)), vars(episode))
    assert list(tmp_path.iterdir()) == [path]
