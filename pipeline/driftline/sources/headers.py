"""What CSV files and Excel sheets share: a header, perhaps under a title, and cells of text."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, repeat

from driftline.core.errors import BadInputError
from driftline.sources.rows import Row
from driftline.sources.templates import normalise_name

LINES_ABOVE_A_HEADER = 30


def known_names(cells: Iterable[str], known: set[str]) -> int:
    """How many known column names a line has, up to the two that tell a header from a title."""
    return min(2, len(known.intersection(map(normalise_name, cells))))


def require_distinct(place: str, header: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise BadInputError(f"{place}: two columns are named '{repeated[0]}'. Rename one.")


def row_under(header: Sequence[str], place: str, cells: Iterable[str]) -> Row:
    """A cell that is empty or missing is None."""
    named = zip(header, chain(cells, repeat("")), strict=False)
    return Row(place, {name: cell or None for name, cell in named if name}, form="cells")
