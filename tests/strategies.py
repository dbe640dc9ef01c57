"""Spaces of every kind, for property tests."""

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)
dtypes = st.sampled_from([np.float16, np.float32, np.float64, np.uint8, np.int32])
leaves = st.one_of(
    st.builds(lambda shape, dtype: spaces.Box(0, 9, shape, dtype), shapes, dtypes),
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-2, 2)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 4), min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, st.integers(1, 3)),
    st.sampled_from(
        [
            spaces.Text(5),
            spaces.Sequence(spaces.Discrete(3)),
            spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
            spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
            spaces.Box(0, 255, (200, 200), np.uint8),
        ]
    ),
)
any_space = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple),
        st.dictionaries(st.sampled_from("abc"), inner, min_size=1).map(spaces.Dict),
    ),
    max_leaves=4,
)
