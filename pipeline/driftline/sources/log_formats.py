"""The dialogues in one row of a log: a pair, a prompt's responses, or one list of messages."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from driftline.logs import LogMessage, turn_places
from driftline.sources.log_columns import Columns
from driftline.sources.messages import is_dialogue, read_messages
from driftline.sources.rows import Row
from driftline.sources.templates import as_text, unpacked
from driftline.sources.usual import read_prompt

_TRUTHS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}
_DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))")  # 1,000 could be a thousand


@dataclass(frozen=True)
class Dialogue:
    messages: list[LogMessage]
    reward: float | None = None
    label: bool | None = None


@dataclass(frozen=True)
class Dialogues:
    by_name: dict[str, Dialogue]
    """By what sets each one's id apart from the row's: `chosen`, a number, or nothing."""
    columns: dict[str, Any] = field(default_factory=dict)


def read_dialogues(columns: Columns) -> Dialogues:
    row = columns.row
    if columns.has("chosen") or columns.has("rejected"):
        chosen, rejected = _pair(columns)
        sides = {"chosen": Dialogue(chosen, 1.0), "rejected": Dialogue(rejected, 0.0)}
        return Dialogues(sides, columns.rest("messages", "chosen", "rejected"))
    whole = _messages(columns)
    ends_on_a_question = not whole or whole[-1]["role"] != "assistant"
    is_named = columns.spec.response is not None
    if columns.template("response") and (
        is_named or not turn_places(whole) or (ends_on_a_question and columns.has("response"))
    ):
        prompt = _as_context(whole or _prompt(columns))
        found = [_continued(prompt, reply) for reply in _responses(columns)]
        rest = columns.rest("messages", "response")
    elif whole:
        found, rest = [whole], columns.rest("messages")
    else:
        raise row.error(
            f"no column holds a dialogue or a response. The row has {', '.join(row.values)}. Name "
            "one in trajectories.messages or trajectories.response, or read a file of prompts "
            "alone with `tasks`."
        )
    marks = (columns.each(role, len(found)) for role in ("reward", "label", "finish_reason"))
    dialogues = {}
    for number, (messages, reward, label, ending) in enumerate(zip(found, *marks, strict=True)):
        messages = _completed(columns, messages)
        if ending == "length":
            last = turn_places(messages)[-1]
            messages[last] = messages[last] | {"finish_reason": ending}
        label, reward = _label(label, row), _reward(reward, row)
        if label is not None and not columns.template("reward"):
            reward = float(label)
        dialogues[str(number) if len(found) > 1 else ""] = Dialogue(messages, reward, label)
    return Dialogues(dialogues, rest)


def _messages(columns: Columns) -> list[LogMessage]:
    """None where the recipe names a prompt instead."""
    if not columns.has("messages") or (columns.spec.prompt and not columns.spec.messages):
        return []
    return read_messages(columns.value("messages"), columns.row, "the dialogue")


def _prompt(columns: Columns) -> list[LogMessage]:
    row, template = columns.row, columns.template("prompt")
    if template is None:
        raise row.error(
            f"no column holds the prompt. The row has {', '.join(row.values)}. Name one in "
            "trajectories.prompt."
        )
    return [*_history(row), *read_prompt(template, row, "trajectories.prompt")]


def _history(row: Row) -> list[LogMessage]:
    """Alpaca's form holds earlier exchanges as [question, reply] lists."""
    history = unpacked(row.values.get("history")) or []
    if is_dialogue(history):
        return read_messages(history, row, "the history")
    if not (
        isinstance(history, list) and all(isinstance(e, list) and len(e) == 2 for e in history)
    ):
        return []  # a column of that name that holds something else
    return [
        {"role": role, "content": as_text(text)}
        for exchange in history
        for role, text in zip(("user", "assistant"), exchange, strict=True)
    ]


def _responses(columns: Columns) -> list[list[LogMessage]]:
    value = columns.value("response")
    # A reply may itself be a JSON list, so text is several replies only under a plural name.
    if str(columns.template("response")).endswith("s}"):
        value = unpacked(value)
    many = value if isinstance(value, list) and not is_dialogue(value) else [value]
    if not many or any(response is None for response in many):
        raise columns.row.error("a response is missing. Mend or remove the row.")
    return [_reply(response, columns.row, "the response") for response in many]


def _reply(value: Any, row: Row, column: str) -> list[LogMessage]:
    parsed = unpacked(value)
    if is_dialogue(parsed) and (isinstance(parsed, list) or not isinstance(value, str)):
        return read_messages(value, row, column)
    if isinstance(value, dict | list):
        raise row.error(
            f"{column} is neither text nor messages. Name the part of it that is, as in "
            "{response.text}."
        )
    return [{"role": "assistant", "content": as_text(value)}]


def _pair(columns: Columns) -> tuple[list[LogMessage], list[LogMessage]]:
    row, sides = columns.row, []
    for name in ("chosen", "rejected"):
        if columns.value(name) is None:
            raise row.error(f"the pair has no {name} side. Mend it, or set trajectories.{name}.")
        sides.append(_reply(columns.value(name), row, f"the {name} side"))
    chosen, rejected = sides
    prompt = _messages(columns)
    # Beside a pair, `messages` is often a copy of its chosen side.
    if not prompt or prompt[-1]["role"] == "assistant":
        is_implicit = not columns.template("prompt") and chosen[0]["role"] != "assistant"
        prompt = [] if is_implicit else _prompt(columns)
    if _repeats_the_prompt(prompt, chosen) and _repeats_the_prompt(prompt, rejected):
        last = min(max(turn_places(side), default=0) for side in sides)
        shared = next((i for i in range(last) if chosen[i] != rejected[i]), last)
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    context = _as_context(prompt)
    return _completed(columns, context + chosen), _completed(columns, context + rejected)


def _repeats_the_prompt(prompt: list[LogMessage], reply: list[LogMessage]) -> bool:
    return not prompt or (prompt[-1]["role"] == "user" and reply[0]["role"] in ("system", "user"))


def _continued(prompt: list[LogMessage], reply: list[LogMessage]) -> list[LogMessage]:
    return reply if _repeats_the_prompt(prompt, reply) else prompt + reply


def _as_context(messages: list[LogMessage]) -> list[LogMessage]:
    return [m | {"weight": 0} if m["role"] == "assistant" else m for m in messages]


def _completed(columns: Columns, messages: list[LogMessage]) -> list[LogMessage]:
    """With the row's system message, and with the replies that are only context marked."""
    if (system := columns.text("system")) and messages[0]["role"] not in ("system", "developer"):
        messages = [{"role": "system", "content": system}, *messages]
    roles = [message["role"] for message in messages]
    start = roles.index("user") if "user" in roles else len(roles)  # a greeting answers nothing
    turns = [place for place in turn_places(messages) if place > start]
    if not turns:
        raise columns.row.error(
            "the dialogue has no assistant message after a user message, so nothing in it can be "
            "scored or trained on. Mend or remove the row."
        )
    start = turns[-1] if columns.spec.turns == "last" else start
    return [*_as_context(messages[:start]), *messages[start:]]


def _label(value: Any, row: Row) -> bool | None:
    text = as_text(value).strip().lower()
    if text and text not in _TRUTHS:
        raise row.error(
            f"the label {text[:40]!r} is neither true nor false. Mend it, or set "
            'trajectories.label to another column or to "".'
        )
    return _TRUTHS.get(text)


def _reward(value: Any, row: Row) -> float | None:
    text = as_text(value).strip().lower()
    if text in ("", "nan", "null", "none"):
        return None
    try:
        number = float(
            _TRUTHS.get(text, text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text)
        )
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise row.error(
            f"the reward {text[:40]!r} is not a plain number. Mend it, or set trajectories.reward "
            'to another column or to "".'
        )
    return number
