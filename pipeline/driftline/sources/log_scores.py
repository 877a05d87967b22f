"""Parses the labels and rewards in logs, such as `yes`, `1.0` or `0,5`."""

import math
import re
from typing import Any

from driftline.sources.rows import Row
from driftline.sources.templates import as_text

_TRUTHS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}
_DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))")  # 1,000 could be a thousand


def read_label(value: Any, row: Row) -> bool | None:
    text = as_text(value).strip().lower()
    if text and text not in _TRUTHS:
        raise row.error(
            f"the label {text[:40]!r} is neither true nor false. Mend it, or set "
            'trajectories.label to another column or to "".'
        )
    return _TRUTHS.get(text)


def read_reward(value: Any, row: Row) -> float | None:
    text = as_text(value).strip().lower()
    if text in ("", "nan", "null", "none"):
        return None
    written = text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text
    try:
        number = float(_TRUTHS.get(text, written))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise row.error(
            f"the reward {text[:40]!r} is not a plain number. Mend it, or set trajectories.reward "
            'to another column or to "".'
        )
    return number
