"""Reads the dialogues in a log's row: a pair, a prompt's responses, or one list of messages."""

import math
import re
from types import NoneType
from typing import Any, NamedTuple

from driftline.core.logs import (
    REASONING,
    LogMessage,
    as_context,
    is_cut_off,
    role_of,
    text_of,
    turn_indices,
)
from driftline.core.records import shared_prefix
from driftline.sources.column_names import read_prompt
from driftline.sources.formats.base import Fields, says_cut_off
from driftline.sources.formats.hh import is_open_transcript, is_transcript, transcript_messages
from driftline.sources.log_columns import Columns
from driftline.sources.messages import holds_messages, is_dialogue, is_plain, read_messages
from driftline.sources.rows import Row
from driftline.sources.templates import as_text, has_column, normalise_name, parse_cell, pick

_PLURALS = ("{responses}", "{completions}", "{outputs}", "{generations}")
_NOT_PLAIN = {"chosen", "rejected", "response", "system", "label", "finish_reason"}
_TRUTHS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}
_DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))")  # 1,000 could be a thousand


class Dialogue(NamedTuple):
    """The fields of a `Log` that depend on the row's format."""

    messages: list[LogMessage]
    reward: float | None
    label: bool | None
    columns: dict[str, Any]


def read_dialogues(columns: Columns) -> dict[str, Dialogue]:
    """The row's dialogues, by what each adds to the row's id: `chosen`, a number, or nothing."""
    if plain := _plain_dialogue(columns):
        return {"": plain}
    row = columns.row
    if columns.has("chosen") or columns.has("rejected"):
        chosen, rejected = _pair(columns)
        rest = columns.other_columns("messages", "chosen", "rejected")
        return {
            "chosen": Dialogue(chosen, 1.0, None, rest),
            "rejected": Dialogue(rejected, 0.0, None, rest),
        }
    whole = _messages(columns)
    ends_on_a_question = not whole or whole[-1]["role"] != "assistant"
    is_named = columns.spec.response is not None
    if columns.template("response") and (
        is_named or not turn_indices(whole) or (ends_on_a_question and columns.has("response"))
    ):
        prompt = as_context(whole or _prompt(columns))
        replies = (
            _responses(columns) if whole else _after_a_transcript(columns, _responses(columns))
        )
        found = [_append_reply(prompt, reply, row) for reply in replies]
        rest = columns.other_columns("messages", "response")
    elif whole:
        found, rest = [whole], columns.other_columns("messages")
    else:
        raise row.error(
            f"no column holds a dialogue or a response. The row has {', '.join(row.values)}. Name "
            "one in trajectories.messages or trajectories.response, or read a file of prompts "
            "alone with `tasks`."
        )
    given = [columns.per_response(role, len(found)) for role in ("reward", "label")]
    given.append(_cut_off(columns, len(found)))
    logs = {}
    for number, (messages, reward, label, is_cut) in enumerate(zip(found, *given, strict=True)):
        messages = _finalise(columns, messages)
        if is_cut:
            last = turn_indices(messages)[-1]
            messages[last] = messages[last] | {"finish_reason": "length"}
        label, reward = _label(label, row), _reward(reward, columns)
        if label is not None and not columns.template("reward"):
            reward = float(label)
        suffix = str(number) if len(found) > 1 else ""
        logs[suffix] = Dialogue(messages, reward, label, rest)
    return logs


def _cut_off(columns: Columns, count: int) -> list[bool]:
    """For each response, whether the row says that it was cut off."""
    reasons = parse_cell(columns.value("finish_reason"))
    if isinstance(reasons, list) and count == 1 and reasons:  # perhaps one for each turn
        return [is_cut_off(reasons[-1])]
    if isinstance(reasons, list):
        return list(map(is_cut_off, columns.per_response("finish_reason", count)))
    around, _, _ = (columns.template("response") or "").strip("{}").rpartition(".")
    if around and reasons is None and has_column(columns.row, around):  # as in choices.0.message
        return [says_cut_off(Fields(pick(f"{{{around}}}", columns.row, around)))] * count
    return [is_cut_off(reasons)] * count


def _plain_dialogue(columns: Columns) -> Dialogue | None:
    """A shortcut for the commonest row, which the rules below would leave as it is."""
    if (
        not columns.is_known_to_lack(_NOT_PLAIN)
        or columns.spec.prompt
        or columns.spec.turns != "all"
    ):
        return None
    given = columns.value("messages")
    if not (type(given) is list and len(given) > 1 and all(map(is_plain, given))):
        return None
    if given[given[0]["role"] == "system"]["role"] != "user" or given[-1]["role"] != "assistant":
        return None
    if not isinstance(reward := columns.value("reward"), (float, int, NoneType)):
        return None
    return Dialogue(given, _reward(reward, columns), None, columns.other_columns("messages"))


def _messages(columns: Columns) -> list[LogMessage]:
    """The row's list of messages, which is empty if the recipe names a prompt column instead."""
    if not columns.has("messages") or (columns.spec.prompt and not columns.spec.messages):
        return []
    if is_transcript(given := columns.value("messages")):
        return transcript_messages(given)
    return read_messages(given, columns.row, "the dialogue")


def _prompt(columns: Columns) -> list[LogMessage]:
    row, template = columns.row, columns.template("prompt")
    if template is None:
        raise row.error(
            f"no column holds the prompt. The row has {', '.join(row.values)}. Name one in "
            "trajectories.prompt."
        )
    if transcript := _open_transcript(columns):
        return transcript_messages(transcript)[:-1]
    return [*_history(row), *read_prompt(template, row, "trajectories.prompt")]


def _open_transcript(columns: Columns) -> str | None:
    prompt = columns.value("prompt")
    return prompt.rstrip() if isinstance(prompt, str) and is_open_transcript(prompt) else None


def _after_a_transcript(
    columns: Columns, replies: list[list[LogMessage]]
) -> list[list[LogMessage]]:
    """A reply to a transcript goes on in its form: after a space, and perhaps for several turns."""
    if not _open_transcript(columns):
        return replies
    texts = (reply[0]["content"] if all(map(is_plain, reply)) else None for reply in replies)
    return [
        transcript_messages(f"Assistant:{text}") if text and len(reply) == 1 else reply
        for text, reply in zip(texts, replies, strict=True)
    ]


def _history(row: Row) -> list[LogMessage]:
    """The row's earlier turns, as messages or as Alpaca's [question, reply] lists."""
    history = parse_cell(pick("{history}", row, "history")) if has_column(row, "history") else []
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
    is_plural = normalise_name(str(columns.template("response"))) in _PLURALS
    # A reply may itself be a JSON list, so text is several replies only under a plural name.
    value = parse_cell(value) if is_plural else value
    # Likewise a list of messages is one reply, with its tool calls, unless the name is plural.
    is_several = isinstance(value, list) and (is_plural or not is_dialogue(value))
    many = value if is_several else [value]
    if not many or any(response is None for response in many):
        raise columns.row.error("a response is missing. Mend or remove the row.")
    return [_reply(response, columns.row, "the response") for response in many]


def _reply(value: Any, row: Row, column: str, *, in_pair: bool = False) -> list[LogMessage]:
    if holds_messages(value) and (row.form == "cells" or not isinstance(value, str) or in_pair):
        return read_messages(value, row, column)
    if isinstance(value, dict | list):
        raise row.error(
            f"{column} is neither text nor messages. Name the part of it that is, as in "
            "{response.text}."
        )
    return [{"role": "assistant", "content": as_text(value)}]


def _pair(columns: Columns) -> tuple[list[LogMessage], list[LogMessage]]:
    row, values = columns.row, {name: columns.value(name) for name in ("chosen", "rejected")}
    prompt = _messages(columns)
    if values["chosen"] is None:  # as in ms-swift, where only the rejected side stands apart
        asked = max((n for n, m in enumerate(prompt, start=1) if m["role"] == "user"), default=0)
        if columns.template("rejected") == "{rejected_messages}":  # a whole dialogue
            asked = 0
        prompt, values["chosen"] = prompt[:asked], prompt[asked:] or columns.value("response")
    if name := next((name for name, value in values.items() if value is None), None):
        raise row.error(f"the pair has no {name} side. Mend it, or set trajectories.{name}.")
    sides = [_reply(v, row, f"the {name} side", in_pair=True) for name, v in values.items()]
    if prompt and prompt[-1]["role"] == "assistant":  # the messages repeat the chosen side
        prompt = prompt[: -len(sides[0])] if sides[0][0]["role"] == "assistant" else []
    elif not prompt and columns.has("prompt"):
        prompt, sides = _prompt(columns), _after_a_transcript(columns, sides)
    elif not prompt and not any(map(holds_messages, values.values())):
        sides = _split_texts(*map(as_text, values.values()))
    chosen, rejected = (_append_reply(as_context(prompt), side, row) for side in sides)
    if not prompt or _repeats_prompt(prompt, sides[0]):  # then their prompt is what they share
        last = min(max(turn_indices(side), default=0) for side in (chosen, rejected))
        shared = shared_prefix(chosen[:last], rejected)
        chosen, rejected = (
            as_context(side[:shared]) + side[shared:] for side in (chosen, rejected)
        )
    return _finalise(columns, chosen), _finalise(columns, rejected)


def _split_texts(first: str, second: str) -> list[list[LogMessage]]:
    """Parses two texts that include the prompt, as "Human:" transcripts or as a shared start."""
    texts = (first, second)
    if all(map(is_transcript, texts)):
        return list(map(transcript_messages, texts))
    shared = first[: shared_prefix(first, second)]
    end = max(map(shared.rfind, " \n"))
    opening = [{"role": "user", "content": shared[:end]}] if end > 0 else []
    return [[*opening, {"role": "assistant", "content": text[end + 1 :]}] for text in texts]


def _repeats_prompt(prompt: list[LogMessage], reply: list[LogMessage]) -> bool:
    """Whether a reply is a whole dialogue, and not what follows its prompt."""
    return prompt[-1]["role"] == "user" and reply[0]["role"] in ("system", "user")


def _append_reply(prompt: list[LogMessage], reply: list[LogMessage], row: Row) -> list[LogMessage]:
    if not prompt or not _repeats_prompt(prompt, reply):
        return prompt + reply
    if text_of(prompt[-1]).strip() not in (text_of(message).strip() for message in reply):
        raise row.error(
            "a reply starts as a dialogue of its own, which does not hold the row's prompt. Mend "
            'the row, or set trajectories.prompt to "".'
        )
    lacks_the_system = prompt[0]["role"] == "system" and reply[0]["role"] != "system"
    return prompt[:lacks_the_system] + reply


def _finalise(columns: Columns, messages: list[LogMessage]) -> list[LogMessage]:
    """Adds the row's system message, and gives weight 0 to replies that are only context."""
    if (system := columns.text("system")) and role_of(messages[0]) != "system":
        messages = [{"role": "system", "content": system}, *messages]
    if columns.spec.reasoning == "drop":
        messages = [{k: v for k, v in m.items() if k not in REASONING} for m in messages]
    roles = [message["role"] for message in messages]
    start = roles.index("user") if "user" in roles else len(roles)  # a greeting answers nothing
    turns = turn_indices(messages)
    if not turns or turns[-1] < start:
        raise columns.row.error(
            "the dialogue has no assistant message after a user message, so nothing in it can be "
            "scored or trained on. Mend or remove the row."
        )
    start = turns[-1] if columns.spec.turns == "last" else start
    if "assistant" not in roles[:start]:
        return messages
    return as_context(messages[:start]) + messages[start:]


def _label(value: Any, row: Row) -> bool | None:
    if value is None:
        return None
    text = as_text(value).strip().lower()
    if text and text not in _TRUTHS:
        raise row.error(
            f"the label {text[:40]!r} is neither true nor false. Mend it, or set "
            'trajectories.label to another column or to "".'
        )
    return _TRUTHS.get(text)


def _reward(value: Any, columns: Columns) -> float | None:
    number, pass_at = _number(value, columns.row), columns.spec.pass_at
    return number if number is None or pass_at is None else float(number >= pass_at)


def _number(value: Any, row: Row) -> float | None:
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    text = as_text(value).strip().lower()
    if text in ("", "nan", "null", "none"):
        return None
    written = text.replace(",", ".") if "," in text and _DECIMAL_COMMA.fullmatch(text) else text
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
