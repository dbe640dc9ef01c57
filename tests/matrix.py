"""Long lists of cases. `make test` runs a sample of each, and `make chaos` the rest."""

import itertools

import pytest


def cases(names, sample, rest):
    """Like `parametrize`, with the cases in `rest` left to `make chaos`."""
    rows = [row if "," in names else [row] for row in rest]
    marked = [pytest.param(*row, marks=pytest.mark.matrix) for row in rows]
    return pytest.mark.parametrize(names, [*sample, *marked])


def sampled(name, values, sample):
    """Every one of `values`, with all but those in `sample` left to `make chaos`."""
    assert set(sample) <= set(values)
    return cases(name, sample, [value for value in values if value not in sample])


def combinations(**axes):
    """Every combination of two or more axes. The sample has each value of each at least once."""
    longest = max(map(len, axes.values()))
    sample = list(itertools.islice(zip(*map(itertools.cycle, axes.values()), strict=True), longest))
    rest = [row for row in itertools.product(*axes.values()) if row not in sample]
    return cases(",".join(axes), sample, rest)
