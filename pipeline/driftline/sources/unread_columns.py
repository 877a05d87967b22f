"""Notices columns that look like a reply or a label, and that an import has not used."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from driftline.sources.log_columns import Columns
from driftline.sources.templates import normalise_name

_REPLIES = (
    *("response", "responses", "completion", "completions", "output", "outputs", "reply"),
    *(
        "content",
        "choices",
        "candidates",
        "generation",
        "generations",
        "generatedtext",
        "assistant",
    ),
    *("modeloutput", "modelresponse", "assistantresponse", "finalresponse", "prediction"),
)
_LABELS = (
    *("reward", "rewards", "score", "scores", "label", "labels", "rating", "ratings", "stars"),
    *("thumbs", "thumbsup", "feedback", "userfeedback", "userrating", "vote", "liked", "grade"),
    *("correct", "iscorrect", "success", "passed", "resolved", "winner", "preference"),
)
_LOOKS_LIKE = {
    **dict.fromkeys(_REPLIES, ("a reply", "response")),
    **dict.fromkeys(_LABELS, ("a reward or a label", "reward")),
}


def unread_columns(columns: Columns, others: Mapping[str, Any]) -> Iterator[str]:
    """A note on each. `others` are the row's columns without those that became messages."""
    for name, thing, role in _suspects(tuple(others)):
        value, plain = others[name], normalise_name(name)
        if value in (None, "", [], {}) or getattr(columns.spec, role) == "":
            continue
        used = (normalise_name((columns.template(one) or "")[1:-1]) for one in ("reward", "label"))
        if not (
            plain in used or plain in columns.spec.named_columns or _is_known(plain, value, columns)
        ):
            yield (
                f"the column '{name}' looks like {thing}, and is not read. If it is one, name it "
                f"in trajectories.{role}."
            )


def _is_known(name: str, value: Any, columns: Columns) -> bool:
    """The options of a question, or the scores beside a reward, as Inspect and exports have."""
    if name == "choices":
        return isinstance(value, list) and not isinstance(value[0], dict)
    return name in ("score", "scores") and columns.template("reward") == "{reward}"


@lru_cache(maxsize=256)
def _suspects(names: tuple[str, ...]) -> list[tuple[str, str, str]]:
    looks = ((name, _LOOKS_LIKE.get(normalise_name(name))) for name in names)
    return [(name, *like) for name, like in looks if like]
