"""Writes Markdown, escaping the text that comes from users and models."""

import re

from driftline.core.tables import Table, printable

# Inside a word, an underscore has no effect. A colon or a dot can make a link of an address.
_ACTIVE = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=\bwww)\.", re.IGNORECASE)
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "\n": "↵"})


def text(plain: str) -> str:
    """Escapes text for use inside a line or a table's cell."""
    return _ACTIVE.sub(r"\\\g<0>", printable(plain)).translate(_ENTITIES)


def code(lines: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", lines))])
    return f"{fence}{language}\n{printable(lines)}\n{fence}"


def table(plain: Table) -> str:
    rules = ["---:" if i in plain.figures else "---" for i in range(len(plain.header))]
    lines = [map(text, plain.header), rules, *(map(text, row) for row in plain.rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
