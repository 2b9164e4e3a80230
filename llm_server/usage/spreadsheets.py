"""Writing CSV that a spreadsheet shows as it is."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

_ROWS_IN_A_PIECE = 500


def csv_text(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    lines = chain([heading], rows)
    while piece := list(islice(lines, _ROWS_IN_A_PIECE)):
        text = io.StringIO()
        csv.writer(text).writerows(map(_escaped, row) for row in piece)
        yield text.getvalue()


def _escaped(cell: object) -> object:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "'")) else cell
