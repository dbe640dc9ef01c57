"""Agents' names as they end the columns of a CSV file, such as `return_<agent>`."""

import re
from typing import Any

_BREAKS_A_ROW = re.compile(r'[,"\r\n]')
# A spreadsheet that splits at semicolons or tabs would begin a cell here.
_BEGINS_A_FORMULA = re.compile(r"(?<=[;\t])(?=[=+\-@])")


def column_labels(agents: list[Any]) -> list[str]:
    """A name for each agent, distinct even to a reader that strips spaces."""
    wanted = [f"_{agent}" for agent in agents]
    names = [_BEGINS_A_FORMULA.sub("'", _BREAKS_A_ROW.sub(";", name)) for name in wanted]
    spoken_for = {name.strip() for name in names}
    given = set()
    # An agent whose name needs no change has the first claim to it.
    for at in sorted(range(len(names)), key=lambda at: names[at].strip() != wanted[at]):
        stem, number = names[at].strip(), 2
        if stem in given:
            while f"{stem}_{number}" in spoken_for:
                number += 1
            names[at] = f"{stem}_{number}"
            spoken_for.add(names[at])
        given.add(stem)
    return [name[1:] for name in names]
