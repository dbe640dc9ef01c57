"""The buffer "classes": what kind of thing each pixel shows."""

from typing import Any

import numpy as np

from vecenv._base.opencv import load_cv2

CLASSES = (
    *("Wall", "Floor", "Self", "Player", "Monster", "Explosive", "Hazard"),
    *("Health", "Armor", "Ammo", "Weapon", "Key", "Powerup", "Power", "Artifact"),
    *("PuzzleItem", "QuestItem", "Token", "InteractiveObject", "Breakable", "Bridge"),
    *("Decoration", "Vegetation", "LightSource", "DynamicLight", "Gore", "Gibs", "SFX"),
    *("MapSpot", "ScriptThing", "Internal", "Other"),
)
"""The name of each number in the buffer. All but the first two and the last are ViZDoom's."""
_NUMBERS = {name: number for number, name in enumerate(CLASSES)}
_OTHER = _NUMBERS["Other"]
# The engine gives the map itself the labels 0 and 1, and lists only objects.
_WITHOUT_OBJECTS = np.array([_NUMBERS["Wall"], _NUMBERS["Floor"], *[_OTHER] * 254], np.uint8)


def classes_of(state: Any) -> np.ndarray:
    """The engine's labels tell objects apart, with other numbers in every frame."""
    table = _WITHOUT_OBJECTS.copy()
    for label in state.labels:
        table[label.value] = _NUMBERS.get(label.object_category, _OTHER)
    return load_cv2().LUT(state.labels_buffer, table)
