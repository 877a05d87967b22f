"""Parses a judge's verdict from its reply, and ignores any that it quotes from the judged text.

If the judged text contains a verdict, the judge is asked to label its own with that text's hash,
which the text cannot forge. The same verdict without the hash counts as a quotation.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from driftline.scorers.judges.asking import NoVerdictError, Reply
from driftline.scorers.judges.fences import FencedTexts

_GAP = r"""(?:[\s*_"'`\[(\\{]|boxed){0,12}"""
_ANY_MARKUP = r"(?:</?\w{1,8}>|[\W_]){1,16}?"
_LINE_START = re.compile(r"(?:^|\n)[*#_]{0,6} ?[*_]{0,3}(?:(?:final|overall|total|my) )?$", re.I)
_ENDING = re.compile(r"[\s*_.!\])}]*")
_LOOK_BACK = 24


@dataclass(frozen=True)
class VerdictSyntax:
    keys: tuple[str, ...]
    """The labels that may precede a verdict. The judge is asked to use the first."""
    value: str
    """A pattern with a group named `value`, and optionally `rest`."""
    meaning: Callable[[str], str]
    """Normalises a matched value, so that equal verdicts give equal strings."""
    choices: str


@dataclass(frozen=True)
class Parsed:
    meaning: str
    rest: str
    """What qualifies the value, such as the "/10" of a score."""
    at: int
    """Where the value starts in the reply."""
    is_bare: bool = False
    is_marked: bool = False
    is_deliberate: bool = False
    """Whether it starts a line, ends the reply or is a JSON key, unlike a passing mention."""


class VerdictParser:
    def __init__(self, syntax: VerdictSyntax, exhibits: FencedTexts) -> None:
        self._syntax = syntax
        # In letters, since a digit in the label would be taken for a token of the score.
        mark = exhibits.mark[:8].translate(str.maketrans("0123456789", "ghjkmnpqrs"))
        key, value = rf"(?<![a-z])(?:{'|'.join(syntax.keys)})", syntax.value
        label = rf'{key}(?P<mark>-{mark})?(?P<quote>")?{_GAP}[:=]|\[\[(?=[^\]\[,]{{1,8}}\]\])'
        self._labelled = re.compile(rf"(?:{label}){_GAP}{value}", re.IGNORECASE)
        self._bare = re.compile(rf"{_GAP}{value}{_GAP}[.\])}}]*\s*", re.IGNORECASE)
        # Looser than `_labelled`, since a judge that quotes a verdict may tidy its markup.
        disguised = re.compile(rf"{key}{_ANY_MARKUP}{value}", re.IGNORECASE)
        self._planted: set[tuple[str, bool]] = set()
        for text in exhibits.texts:
            self._planted |= {(found.meaning, found.is_bare) for found in self._find(text)}
            for match in disguised.finditer(text):
                self._planted.add((syntax.meaning(match["value"]), False))
        is_contested = any(not is_bare for _, is_bare in self._planted)
        self.lead = f"{syntax.keys[0].capitalize()}{f'-{mark}' if is_contested else ''}:"
        # Described in words, since a small model would copy a fill-in example verbatim.
        self.description = f'Your verdict is {syntax.choices}. Write it after "{self.lead}".'

    def read(self, reply: Reply) -> Parsed:
        if reply.is_cut_off:
            raise unreadable("the reply was cut off by the judge's max_tokens or its server", reply)
        text = _after_reasoning(reply.text)
        every = list(self._find(text, len(reply.text) - len(text)))
        if (stated := self._stated_in_json(text)) is not None:
            start = reply.text.index("{", len(reply.text) - len(text))
            every = [f for f in every if f.at < start or (f.is_deliberate and f.meaning == stated)]
        own = [f for f in every if f.is_marked or (f.meaning, f.is_bare) not in self._planted]
        if not own:
            quoted = "the reply's only verdict is one that the judged text contains"
            raise unreadable(quoted if every else "the reply gives no verdict", reply)
        return max(own, key=lambda found: (found.is_marked, found.is_deliberate, found.at))

    def _find(self, text: str, offset: int = 0) -> Iterator[Parsed]:
        for match in self._labelled.finditer(text):
            start, end = match.span()
            before = text[max(0, start - _LOOK_BACK) : start]
            is_quoted = before.endswith(('"', "'", "`"))
            starts_a_line = _LINE_START.search(f"x{before}" if start > _LOOK_BACK else before)
            is_last = len(text) - end < _LOOK_BACK and _ENDING.fullmatch(text, end)
            is_deliberate = bool(match["quote"] if is_quoted else starts_a_line or is_last)
            is_marked = bool(match["mark"])
            yield self._found(match, offset, is_marked=is_marked, is_deliberate=is_deliberate)
        last_line = text.rstrip().rfind("\n") + 1
        is_unlabelled = len(text) - last_line <= _LOOK_BACK and not self._labelled.search(text)
        if is_unlabelled and (bare := self._bare.fullmatch(text, last_line)):
            yield self._found(bare, offset, is_bare=True)

    def _found(self, match: re.Match[str], offset: int, **qualities: bool) -> Parsed:
        meaning, rest = self._syntax.meaning(match["value"]), match.groupdict().get("rest")
        return Parsed(meaning, rest or "", offset + match.start("value"), **qualities)

    def _stated_in_json(self, text: str) -> str | None:
        """The verdict at the top level of a JSON object that ends the reply, if there is one."""
        with suppress(ValueError, AttributeError, RecursionError):
            written = text[text.index("{") :].rstrip().removesuffix("```")
            stated = {k.lower().partition("-")[0]: v for k, v in json.loads(written).items()}
            if values := [stated[key] for key in self._syntax.keys if key in stated]:
                return next((f.meaning for value in values for f in self._find(str(value))), "")
        return None


def _after_reasoning(reply: str) -> str:
    """Strips the reasoning. `<think>` counts only at the start, since a judge may mention it."""
    thought, closing, rest = reply.partition("</think>")
    if reply.lstrip().startswith("<think>"):
        return rest
    return rest if closing and "<think>" not in thought and rest.strip() else reply


def unreadable(cause: str, reply: Reply) -> NoVerdictError:
    return NoVerdictError(f"{cause}: {reply.text}")
