"""The rows of each export format, for one dialogue, a pair, or a labelled dialogue."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, ClassVar

from driftline.core import exact_json
from driftline.core.logs import (
    REASONING,
    LogMessage,
    as_message,
    calls_of,
    role_of,
    text_of,
    turn_indices,
    with_call_ids,
)
from driftline.core.records import ToolSchema, shared_prefix
from driftline.releases.exports.dialogues import Fields, Messages


class Format(ABC):
    layouts: ClassVar[Mapping[str, str]] = {}
    """What the methods of these names give for simple dialogues, as JSON without its braces.

    `{}` stands for the messages before the first reply, then for the rest of each side, and then
    for the label. A format that does not keep a simple message as it is has none.
    """

    def __init__(self) -> None:
        self.losses: Counter[str] = Counter()
        """Counts what the format cannot express, keyed by the phrase that reports it."""

    def row(self, record: Fields, sides: list[Messages], tools: Sequence[ToolSchema]) -> Fields:
        """Formats a record's dialogues as a pair, a labelled dialogue or a plain one."""
        if "chosen_id" in record:
            return self.pair(sides[0], sides[1], tools)
        if "desirable" in record:
            return self.labelled(sides[0], record["desirable"], tools)
        return self.dialogue(sides[0], tools)

    @abstractmethod
    def dialogue(self, messages: Messages, tools: Sequence[ToolSchema]) -> Fields: ...

    @abstractmethod
    def pair(self, chosen: Messages, rejected: Messages, tools: Sequence[ToolSchema]) -> Fields: ...

    def labelled(self, messages: Messages, label: bool, tools: Sequence[ToolSchema]) -> Fields:
        return self.dialogue(messages, tools) | {"label": label}


class OpenAi(Format):
    _KEYS = ("role", "content", "name", "refusal", "tool_calls", "tool_call_id", "weight")
    layouts = {
        "dialogue": '"messages": [{}, {}]',
        "pair": '"input": {{"messages": [{}]}}, '
        '"preferred_output": [{}], "non_preferred_output": [{}]',
        "labelled": '"messages": [{}, {}], "label": {}',
    }

    def dialogue(self, messages: Messages, tools: Sequence[ToolSchema]) -> Fields:
        return {"messages": self._messages(messages)} | ({"tools": tools} if tools else {})

    def pair(self, chosen: Messages, rejected: Messages, tools: Sequence[ToolSchema]) -> Fields:
        shared = shared_messages(chosen, rejected)
        chosen, rejected = self._messages(chosen), self._messages(rejected)
        prompt = [{k: v for k, v in m.items() if k != "weight"} for m in chosen[:shared]]
        return {
            "input": {"messages": prompt} | ({"tools": tools} if tools else {}),
            "preferred_output": chosen[shared:],
            "non_preferred_output": rejected[shared:],
        }

    def _messages(self, messages: Messages) -> Messages:
        result = []
        for message in with_call_ids(messages):
            own = {key: value for key, value in message.items() if key in self._KEYS}
            if message.keys() & REASONING:
                own["content"] = text_of(message)
            arguments = list(map(_argument_text, own.get("tool_calls", ())))
            result.append(_with_arguments(own, arguments))
        return result


class Trl(Format):
    """TRL's conversational format. Contents are text, and a call's arguments are objects."""

    _KEYS = ("role", "name", "tool_calls", "tool_call_id", "weight", "finish_reason")
    layouts = {
        "dialogue": '"messages": [{}, {}], "tools": null',
        "pair": '"prompt": [{}], "chosen": [{}], "rejected": [{}], "tools": null',
        "labelled": '"prompt": [{}], "completion": [{}], "label": {}, "tools": null',
    }

    def dialogue(self, messages: Messages, tools: Sequence[ToolSchema]) -> Fields:
        return {"messages": self._messages(messages)} | self._tools(tools)

    def pair(self, chosen: Messages, rejected: Messages, tools: Sequence[ToolSchema]) -> Fields:
        shared = shared_messages(chosen, rejected)
        chosen, rejected = self._messages(chosen), self._messages(rejected)
        sides = {"chosen": chosen[shared:], "rejected": rejected[shared:]}
        return {"prompt": chosen[:shared]} | sides | self._tools(tools)

    def labelled(self, messages: Messages, label: bool, tools: Sequence[ToolSchema]) -> Fields:
        start, messages = turn_indices(messages)[0], self._messages(messages)
        parts = {"prompt": messages[:start], "completion": messages[start:], "label": label}
        return parts | self._tools(tools)

    def _messages(self, messages: Messages) -> Messages:
        return [
            _with_arguments(
                {key: value for key, value in message.items() if key in self._KEYS}
                | {"role": as_message(message)["role"], "content": text_of(message)},
                [call["arguments"] for call in calls_of(message)],
            )
            for message in messages
        ]

    def _tools(self, tools: Sequence[ToolSchema]) -> Fields:
        """The tools as JSON text. Every row has the column, so that all rows share a schema."""
        return {"tools": exact_json.dumps(tools) if tools else None}


class ShareGpt(Format):
    """ShareGPT as LLaMA-Factory reads it: the two sides alternate, and the assistant is last."""

    def dialogue(self, messages: Messages, tools: Sequence[ToolSchema]) -> Fields:
        turns = self._turns(self._from_first_user(self._to_last_reply(messages)))
        return {"conversations": turns} | _system_and_tools(messages, tools)

    def pair(self, chosen: Messages, rejected: Messages, tools: Sequence[ToolSchema]) -> Fields:
        shared = shared_messages(chosen, rejected)
        better, worse = (self._turns(self._to_last_reply(s)[shared:]) for s in (chosen, rejected))
        prompt = self._turns(self._from_first_user(chosen[:shared]))
        if len(better) == len(worse) == 1:
            row = {"conversations": prompt, "chosen": better[0], "rejected": worse[0]}
        else:  # LLaMA-Factory has no form for sides of several turns, so this is ETO's
            row = {"prompt": prompt, "chosen": better, "rejected": worse}
        return row | _system_and_tools(chosen[:shared], tools)

    def _to_last_reply(self, messages: Messages) -> Messages:
        end = turn_indices(messages)[-1] + 1
        self.losses["message(s) after a last reply are left out"] += len(messages) - end
        return messages[:end]

    def _from_first_user(self, messages: Messages) -> Messages:
        roles = [message["role"] for message in messages]
        start = roles.index("user") if "user" in roles else len(roles)
        greetings = start - (_system(messages) is not None)
        self.losses["message(s) before the user's first are left out"] += greetings
        return messages[start:]

    def _turns(self, messages: Messages) -> list[Fields]:
        turns: list[Fields] = []
        for is_reply, run in groupby(messages, lambda m: m["role"] == "assistant"):
            joined = list(run)
            self.losses["message(s) are joined to the one before"] += len(joined) - 1
            text = "\n\n".join(filter(None, map(text_of, joined)))
            if calls := [call for message in joined for call in calls_of(message)]:
                value = exact_json.dumps(calls[0] if len(calls) == 1 else calls)
                turns.append({"from": "function_call", "value": value})
                turns[-1] |= {"content": text} if text else {}
                loss = "text(s) beside a call are in `content`, which trainers ignore"
                self.losses[loss] += bool(text)
            else:
                speaker = "observation" if joined[0]["role"] == "tool" else "human"
                turns.append({"from": "gpt" if is_reply else speaker, "value": text})
            if is_reply and all(message.get("weight") == 0 for message in joined):
                turns[-1]["weight"] = 0
            if joined[-1].get("finish_reason") == "length":
                turns[-1]["finish_reason"] = "length"
        return turns


FORMATS: dict[str, type[Format]] = {"trl": Trl, "openai": OpenAi, "sharegpt": ShareGpt}


def shared_messages(chosen: Messages, rejected: Messages) -> int:
    """The length of a pair's shared prompt, in messages. It ends before either's first turn."""
    most = min(turn_indices(chosen)[0], turn_indices(rejected)[0])
    return shared_prefix(chosen[:most], rejected)


def _argument_text(call: Fields) -> str:
    arguments = call["function"].get("arguments")
    return arguments if isinstance(arguments, str) else exact_json.dumps(arguments or {})


def _with_arguments(message: LogMessage, arguments: Sequence[Any]) -> LogMessage:
    calls = [
        call | {"function": call["function"] | {"arguments": given}}
        for call, given in zip(message.get("tool_calls", ()), arguments, strict=True)
    ]
    return message | {"tool_calls": calls} if calls else message


def _system(messages: Messages) -> str | None:
    is_system = bool(messages) and role_of(messages[0]) == "system"
    return text_of(messages[0]) if is_system else None


def _system_and_tools(messages: Messages, tools: Sequence[ToolSchema]) -> Fields:
    listed = exact_json.dumps([tool["function"] for tool in tools]) if tools else ""
    return {"system": _system(messages) or "", "tools": listed}
