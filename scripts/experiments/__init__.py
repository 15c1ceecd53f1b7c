"""The experiments that `thesis.py` runs. Each draws on a figure, and yields rows of the table."""

from typing import NamedTuple


class Row(NamedTuple):
    what: str
    thesis: str
    ours: str
