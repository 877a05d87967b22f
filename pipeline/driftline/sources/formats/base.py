"""What the readers share: their interface, and the parts that messages are built from."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from driftline.core.logs import LogMessage, is_cut_off
from driftline.sources.templates import as_text, normalise_name, parse_cell

Notes = list[str]
"""A row's `notes`."""
JOINS_LAST, JOINS_NEXT = "driftline_joins_last", "driftline_joins_next"
"""Mark a message that is only a piece of the assistant's message before or after it."""
SUMMARY = "a summary of reasoning, or an encrypted block, is left out: it is not the reasoning."
MAYBE_A_SUMMARY = (
    "thoughts are read as the model's reasoning. If the provider gives only summaries, as it does "
    "for its newer models, set trajectories.reasoning=drop."
)
ENDINGS = ("finish_reason", "stop_reason", "done_reason")


class Fields:
    """An object's members by any spelling of their names: `system_instruction` or camel case."""

    def __init__(self, given: Any) -> None:
        given = parse_cell(given)
        self._given: Mapping[str, Any] = given if isinstance(given, Mapping) else {}
        self._keys = {normalise_name(str(key)): key for key in self._given}
        self._taken: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        """None if it is absent."""
        key = self._keys.get(normalise_name(name))
        return None if key is None else self._given[key]

    def list(self, name: str) -> list[Any]:
        """The member if it is a list, or a cell that holds one, and else an empty list."""
        value = parse_cell(self[name])
        return value if isinstance(value, list) else []

    def has_any(self, plain_names: Iterable[str]) -> bool:
        return not self._keys.keys().isdisjoint(plain_names)

    def take(self, *names: str) -> None:
        """Marks members as read, so that `rest` leaves them out."""
        self._taken.update(map(normalise_name, names))

    def rest(self, keeping: Collection[str] = ()) -> dict[str, Any]:
        gone = {self._keys.get(name) for name in self._taken if name not in keeping}
        return {key: value for key, value in self._given.items() if key not in gone}


class Format:
    """Its methods return None for what another producer wrote, and raise ValueError on a fault."""

    row_keys: tuple[str, ...] = ()
    """A row is shown to `row` if it has one of these keys, given without case or underscores."""

    def row(self, fields: Fields, notes: Notes) -> dict[str, Any] | None:
        """The columns to add to the row, in place of those that it takes from `fields`."""
        return None

    def message(self, given: dict[str, Any], notes: Notes) -> list[LogMessage] | None:
        """The messages in `given`, whose keys are in lower case and whose nulls are gone."""
        return None


class Text(NamedTuple):
    text: str


class Thought(NamedTuple):
    text: str


class Call(NamedTuple):
    id: str | None
    name: Any
    arguments: Any


class Result(NamedTuple):
    id: str | None
    content: Any


Part = Text | Thought | Call | Result


def assembled(given: Mapping[str, Any], parts: Iterable[Part | None]) -> list[LogMessage]:
    """Messages from the parts of `given`, whose other fields they keep. A result stands alone."""
    own = {name: value for name, value in given.items() if name not in ("content", "parts")}
    messages: list[LogMessage] = []
    current: LogMessage | None = None
    for part in (part for part in parts if part is not None):
        if isinstance(part, Result):
            answers = {"tool_call_id": part.id} if part.id else {}
            messages.append({"role": "tool", "content": part.content or "", **answers})
            current = None
            continue
        if current is None:
            messages.append(current := own | {"content": None})
        if isinstance(part, Call):
            call: dict[str, Any] = {
                "function": {"name": part.name, "arguments": part.arguments or {}}
            }
            call |= {"id": part.id} if part.id else {}
            current["tool_calls"] = [*current.get("tool_calls", ()), call]
        else:
            name = "content" if isinstance(part, Text) else "reasoning_content"
            current[name] = "\n".join(filter(None, [current.get(name), as_text(part.text)]))
    return messages or [own | {"content": ""}]


def unreadable(kind: object) -> ValueError:
    return ValueError(f"has a part of type '{kind}', and only text can be trained on")


def kinds_in(content: Any) -> set[str]:
    """The `type` of each part, if `content` is a list of parts."""
    parts = content if isinstance(content, list) else ()
    return {str(part.get("type")) for part in parts if isinstance(part, Mapping)}


def says_cut_off(fields: Fields) -> bool:
    return fields["status"] == "incomplete" or any(is_cut_off(fields[name]) for name in ENDINGS)


def ended(message: Any, fields: Fields) -> Any:
    """The message, marked as cut off if the object around it says so."""
    is_marked = says_cut_off(fields) and isinstance(message, Mapping)
    return {**message, "finish_reason": "length"} if is_marked else message


def exchange(request: list[Any], replies: list[list[Any]]) -> dict[str, Any]:
    """The columns of one request and its replies. The request's own replies are then context."""
    context = [
        one.rest() | {"weight": 0} if (one := Fields(m))["role"] in ("assistant", "model") else m
        for m in request
    ]
    return ({"messages": context} if request else {}) | {"responses": replies}
