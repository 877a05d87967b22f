"""Exports simple dialogues column by column, without parsing their messages.

A dialogue is simple if it has no tools, and each message is only a usual role and a text. Most
formats keep such a message as it is, so its JSON can be copied.
"""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from driftline.core import exact_json
from driftline.releases.exports.dialogues import Dialogues, sides_of
from driftline.releases.exports.formats import Format

_TEXT = r'"(?:[^"\\]|\\["\\bfnrt]|\\u00[01][0-9a-f])*"'
"""A JSON string, with only the escapes that `exact_json` writes."""
_MESSAGE = rf'\{{"role": "(?:system|user|assistant)", "content": {_TEXT}\}}'
_SIMPLE = rf"^\[{_MESSAGE}(?:, {_MESSAGE})+\]$"
_REPLY = '{"role": "assistant"'
"""No text can hold this, since a text's quotes are escaped."""


def simple_dialogues(
    dialogues: Dialogues, cut_off: pl.DataFrame, form: Format, shards: Sequence[Path]
) -> pl.DataFrame:
    """The simple ones in `shards`, in JSON: the `prompt` before the first reply, and the `rest`."""
    if not form.layouts:
        return pl.DataFrame()
    stored, messages = pl.scan_parquet(list(shards), glob=False), pl.col("messages")
    if dialogues.are_logs:
        stored = stored.filter(tools="[]")
    else:  # tools, an environment's examples and cut-off turns all add fields to a message
        role, content = (_quoted(pl.element().struct[name]) for name in ("role", "content"))
        each = messages.list.eval(pl.format('{{"role": {}, "content": {}}}', role, content))
        stored = (
            stored.filter(not dialogues.tools)
            .join(cut_off.lazy(), on="trajectory_id", how="anti")
            .with_columns(messages=pl.format("[{}]", each.list.join(", ")))
            .filter(messages.str.count_matches(_REPLY, literal=True) == pl.col("n_turns"))
        )
    parts = messages.str.strip_prefix("[").str.strip_suffix("]").str.splitn(f", {_REPLY}", 2)
    return (
        stored.filter(messages.str.contains(_SIMPLE), ~messages.str.starts_with(f"[{_REPLY}"))
        .select("trajectory_id", parts.struct.rename_fields(["prompt", "rest"]).struct.unnest())
        .with_columns(rest=_REPLY + pl.col("rest"))
        .collect()
    )


def simple_rows(records: pl.DataFrame, simple: pl.DataFrame, form: Format) -> pl.Series:
    """What `form.row` gives for each record, as JSON without braces. Null if it is not simple."""
    if simple.is_empty():
        return pl.repeat(None, records.height, dtype=pl.String, eager=True)
    rows = records
    for side in sides_of(records.columns):  # a pair's second side gets the suffix `_right`
        rows = rows.join(
            simple, left_on=side, right_on="trajectory_id", how="left", maintain_order="left"
        )
    is_whole = pl.col("turn").is_null() if "turn" in rows.columns else pl.lit(True)
    if "chosen_id" in rows.columns:
        is_whole &= pl.col("prompt") == pl.col("prompt_right")
        row = pl.format(form.layouts["pair"], "prompt", "rest", "rest_right")
    elif "desirable" in rows.columns:
        row = pl.format(form.layouts["labelled"], "prompt", "rest", "desirable")
    else:
        row = pl.format(form.layouts["dialogue"], "prompt", "rest")
    return rows.select(pl.when(is_whole).then(row)).to_series()


def as_json(column: pl.Series) -> pl.Expr:
    """Each value as `exact_json` writes it."""
    if column.dtype == pl.String:
        return _quoted(pl.lit(column))
    # Not a cast to text: polars writes 1e-07 as 1e-7.
    return pl.lit(pl.Series(list(map(exact_json.dumps, column.to_list())), dtype=pl.String))


def _quoted(text: pl.Expr) -> pl.Expr:
    member = pl.struct(text.alias("")).struct.json_encode()
    return member.str.strip_prefix('{"":').str.strip_suffix("}")
