"""Parsers for models' tool-call formats, written as fields of transformers' response templates.

TRL supplies most. Ours cover the families that it lacks, or whose models vary from their template.
A model's format is the one that can parse a call which its chat template has rendered.
"""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import regex

from driftline.core.logs import Call, checked_call
from driftline.core.records import ToolSchema
from driftline.models.dialects.probes import ARGUMENTS, CALL_ID, NAME, TAG

_END = "\ufdd0"
"""A noncharacter appended to a reply. If the parser swallows it, a call was never closed."""
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_NAME = r"(?P<name>[\w.-]+)"
_FILLER = re.compile(r"</[^<>]+>|\s")
_STRING = re.compile(r"""(["'])(?:\\.|(?!\1)[^\\])*\1""", re.DOTALL)
NOT_AS_ASKED = "it is not in the form that was asked for"
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


@dataclass(frozen=True)
class CallFormat:
    name: str
    field: Mapping[str, Any]
    """The `tool_calls` field of a response template."""
    begun: str
    """A pattern for the start of a call, which also finds one that is malformed."""
    ending: str = ""
    """The stop token, if the field expects to see it."""

    @property
    def is_untyped(self) -> bool:
        return bool(self.field.get("content") == "xml-inline")

    def start_in(self, text: str) -> int | None:
        return found.start() if (found := regex.search(self.begun, text)) else None

    def is_begun_in(self, text: str) -> bool:
        return self.start_in(text) is not None

    def parse(self, text: str, tools: Sequence[ToolSchema] = ()) -> tuple[str, list[Call]]:
        """Splits text into the content and the calls. Raises ValueError if a call is malformed."""
        if not self.is_begun_in(text):
            return text, []
        from transformers.utils.chat_parsing import ResponseParser

        words = {"content": "text", "content_args": {"strip": False}, "repeats": True}
        fields = {"tool_calls": self.field, "words": words}
        try:
            parser = ResponseParser({"start_anchor": _END, "fields": fields}, "", tools=list(tools))
            events = parser.feed(text.replace(_END, "") + self.ending + _END)
            parsed, last = parser.finalize()
        except (ValueError, KeyError, RecursionError) as error:
            raise ValueError("its arguments are not well formed") from error
        content = "".join(parsed.get("words", ()))
        if not content.endswith(_END):
            raise ValueError("it is not closed")
        content = content.removesuffix(_END).removesuffix(self.ending)
        if self.is_begun_in(content) or self._skipped_text([*events, *last]):
            raise ValueError(NOT_AS_ASKED)
        calls = [call for found in as_list(parsed.get("tool_calls")) for call in _calls(found)]
        if self.is_untyped and tools:
            calls = [typed(call, tools) for call in calls]
        return content, calls

    def _skipped_text(self, events: Sequence[Mapping[str, Any]]) -> str:
        """Any text inside a call that the parser of tagged arguments has silently skipped."""
        if not self.is_untyped:
            return ""
        chunks = (e.get("text", "") for e in events if e["field"] == "tool_calls")
        pattern = self.field["content_args"]["tag_pattern"]
        return _FILLER.sub("", regex.sub(pattern, "", "".join(chunks), flags=regex.DOTALL))


def _field(opening: str, closing: str, content: str = "json", **more: Any) -> dict[str, Any]:
    named = {"transform": _NAMED} if "?P<name>" in opening else {}
    delimiters = {"open_pattern": opening, "close_pattern": closing}
    return delimiters | {"content": content, "repeats": True} | named | more


_AT_END = rf"(?={_END})"
_NEXT_MISTRAL = rf"(?=\[TOOL_CALLS\]|{_END})"
_BARE = (
    r'\A\s*(?:<\|python_tag\|>)?\s*(?=\{\s*(?:"type":\s*"function",\s*)?"name":[^{]*"parameters":)'
)
_INVOKE = r"<[^<>]*invoke name="

HERMES = CallFormat(
    "JSON in <tool_call> tags", _field("<tool_call>", "</tool_call>"), "<tool_call>"
)
"""The format that the common form uses, so replies in it need no translation."""
BARE_JSON = CallFormat("bare JSON", _field(_BARE, _AT_END), _BARE)
MISTRAL = CallFormat(
    "[TOOL_CALLS]name[ARGS]",
    _field(rf"\[TOOL_CALLS\]\s*{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]", _NEXT_MISTRAL),
    r"\[TOOL_CALLS\]",
)
MISTRAL_LIST = CallFormat(
    "a JSON list after [TOOL_CALLS]", _field(r"\[TOOL_CALLS\]", _NEXT_MISTRAL), r"\[TOOL_CALLS\]"
)
# The template names the tool before the channel, and the models mostly do so after it.
_HARMONY_TO = r"(?:<\|channel\|>\w+)?\s*\bto=(?=[^\s<]+[^<]*<\|(?:channel|constrain|message)\|>)"
_HARMONY = CallFormat(
    "channels addressed to functions",
    _field(rf"{_HARMONY_TO}(?:functions\.)?{_NAME}.*?<\|message\|>", _AT_END),
    _HARMONY_TO,
)
_INVOCATIONS = CallFormat(
    "<invoke> tags",
    _field(
        rf'(?:\s*to=[\w.-]+<\|message\|>)?(?:<[^<>/]*calls?>\s*)?{_INVOKE}"{_NAME}">',
        r"</[^<>]*invoke>\s*(?:</[^<>]*calls?>)?",
        "xml-inline",
        content_args={
            "tag_pattern": r'<[^<>/]*parameter name="(?P<key>[^"]+)"[^<>]*>'
            r"(?P<value>.*?)</[^<>]*parameter>"
        },
    ),
    rf"to=[\w.-]+<\|message\|>\s*<|<[^<>/]*[ _:]calls?>|{_INVOKE}",
)
_PYTHON = CallFormat(
    "Python calls",
    _field(
        r"<\|tool_call_start\|>|<function_calls>", r"<\|tool_call_end\|>|</function_calls>", "text"
    ),
    r"<\|tool_call_start\|>|<function_calls>",
)


@cache
def trl_formats() -> dict[str, CallFormat]:
    """TRL's formats, by model family. Tried after ours, since importing TRL takes seconds."""
    from trl import chat_template_utils

    def of(family: str, name: str, begun: str, **changes: Any) -> tuple[str, CallFormat]:
        field = getattr(chat_template_utils, f"{family}_template")["fields"]["tool_calls"]
        return family, CallFormat(name, field | changes, begun)

    # TRL strips values, which would take the indentation from code, and knows no hyphen in a name.
    parameter = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
    pair = r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
    gemma, deepseek = rf"<\|tool_call>call:{_NAME}", "<\uff5ctool\u2581calls?\u2581begin\uff5c>"
    qwen = {"content_args": {"tag_pattern": parameter}}
    glm = {"content_args": {"tag_pattern": pair}, "open_pattern": rf"<tool_call>\s*{_NAME}\s*"}
    return dict(
        [
            of("qwen3_5", "<function=…> tags", "<tool_call>", **qwen),
            of("glm4moe", "<arg_key> and <arg_value> tags", "<tool_call>", **glm),
            of("gemma4", "<|tool_call>call:name{…}", r"<\|tool_call>", open_pattern=gemma),
            of("deepseekv3", "fenced JSON between DeepSeek's call tokens", deepseek),
            of("deepseekv3_v5", "JSON between DeepSeek's call tokens", deepseek),
        ]
    )


def candidates(
    one: str, two: str, declared: Mapping[str, Any], stop_token: str
) -> Iterator[CallFormat]:
    """Formats to try on a template that renders one call as `one` and two calls as `two`."""
    yield from (HERMES, BARE_JSON, MISTRAL, MISTRAL_LIST, _HARMONY, _INVOCATIONS, _PYTHON)
    yield from trl_formats().values()
    if (field := declared.get("tool_calls")) and (tag := TAG.search(one)):
        for ending in ("", stop_token):
            yield CallFormat("the tokenizer's response template", field, re.escape(tag[0]), ending)
    if inferred := _inferred(one.strip(), two.strip()):
        yield inferred


def _inferred(one: str, two: str) -> CallFormat | None:
    """Infers the format of a template that writes a name and JSON arguments in fixed text."""
    spellings = (json.dumps(ARGUMENTS), json.dumps(ARGUMENTS, separators=(",", ":")))
    arguments = next((text for text in spellings if text in one), None)
    if arguments is None:
        return None
    head, _, after = one.partition(arguments)
    before, named, middle = head.partition(NAME)
    if not named or not (tag := TAG.search(head)):
        return None
    between = two.partition(arguments)[2].partition(NAME)[0]
    opening, closing = _loosely(before), _loosely(after) + ("" if TAG.search(after) else _AT_END)
    if between.strip() and two.count(arguments) == 2:
        opening = f"(?:{opening}|{_loosely(between)})"
        closing = rf"(?={_loosely(between)}[\w.-]+{_loosely(middle)})|{closing}"
    field = _field(f"{opening}{_NAME}{_loosely(middle)}", closing)
    return CallFormat(f"JSON after {tag[0]}", field, re.escape(tag[0]))


def _loosely(text: str) -> str:
    """A pattern for rendered text that allows other whitespace, names, ids and numbers."""
    pattern = r"\s*".join(map(re.escape, text.split()))
    pattern = re.sub(rf"{NAME}|{CALL_ID[:-1]}\d|(?<=:)\d+", r"[\\w.-]+", pattern)
    return rf"\s*{pattern}\s*" if pattern else ""


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) and value else [value]


def _calls(found: Any) -> list[Call]:
    if isinstance(found, str):
        return _python_calls(found)
    functions = (c.get("function", c) if isinstance(c, dict) else c for c in as_list(found))
    return list(map(checked_call, functions))


def _python_calls(source: str) -> list[Call]:
    """Parses calls in Python syntax: `[f(x=1), g()]`, or one call on each line."""

    class JsonConstants(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node

    def call(node: Any) -> Call:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub):  # a name with a hyphen
            last = call(node.right)
            return last | {"name": f"{ast.unparse(node.left).replace(' ', '')}-{last['name']}"}
        if node.args or not all(keyword.arg for keyword in node.keywords):
            raise ValueError
        values = {k.arg: ast.literal_eval(JsonConstants().visit(k.value)) for k in node.keywords}
        return checked_call({"name": ast.unparse(node.func), "arguments": json.dumps(values)})

    try:
        # Some templates, and so their models, write line breaks inside strings.
        escaped = _STRING.sub(lambda string: string[0].replace("\n", "\\n"), source.strip())
        statements: list[Any] = ast.parse(escaped).body
        values = [statement.value for statement in statements]
        if calls := [call(node) for value in values for node in getattr(value, "elts", [value])]:
            return calls
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError):
        pass
    raise ValueError("it needs a name, and a literal value for each named argument")


def typed(call: Call, tools: Sequence[ToolSchema]) -> Call:
    """Parses text arguments as JSON, unless the tool's schema allows a string there."""
    functions = (tool["function"] for tool in tools)
    schema = next((f.get("parameters") for f in functions if f.get("name") == call["name"]), None)
    properties, arguments = (schema or {}).get("properties", {}), dict(call["arguments"])
    for key, value in arguments.items():
        wanted = properties.get(key, {})
        kinds = (option.get("type", ()) for option in wanted.get("anyOf", [wanted]))
        if isinstance(value, str) and not any("string" in kind for kind in kinds):
            with suppress(ValueError, RecursionError):
                arguments[key] = json.loads(value)
    return call | {"arguments": arguments}
