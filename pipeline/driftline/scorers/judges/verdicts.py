"""Reading a judge's verdict out of its reply, and never one that it only quotes.

A verdict that the judged text also spells could be an echo, so it counts only under a label that
holds the fences' mark. The judge is asked for that label whenever the text spells any verdict.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from driftline.scorers.judges.asking import NoVerdictError, Reply
from driftline.scorers.judges.fences import Exhibits

_GAP = r"""(?:[\s*_"'`\[(\\{]|boxed){0,12}"""
_ANY_MARKUP = r"(?:</?\w{1,8}>|[\W_]){1,16}?"
_LINE_START = re.compile(r"(?:^|\n)[*#_]{0,6} ?[*_]{0,3}(?:(?:final|overall|total|my) )?$", re.I)
_ENDING = re.compile(r"[\s*_.!\])}]*")
_LOOK_BACK = 24


@dataclass(frozen=True)
class Vocabulary:
    keys: tuple[str, ...]
    """What a verdict may be labelled with. The first is what the judge is asked for."""
    value: str
    """A pattern with a group named `value`, and optionally `rest`."""
    meaning: Callable[[str], str]
    """Equal for values that say the same."""
    choices: str


@dataclass(frozen=True)
class Found:
    meaning: str
    rest: str
    """What qualifies the value, such as the "/10" of a score."""
    at: int
    """Where the value starts in the reply."""
    is_bare: bool = False
    is_marked: bool = False
    is_deliberate: bool = False
    """It starts a line, ends the reply or is a JSON key, and is not a phrase in the reasons."""


class VerdictForm:
    def __init__(self, vocabulary: Vocabulary, exhibits: Exhibits) -> None:
        self._vocabulary = vocabulary
        # In letters, since a digit in the label would be taken for a token of the score.
        mark = exhibits.mark[:8].translate(str.maketrans("0123456789", "ghjkmnpqrs"))
        key, value = rf"(?<![a-z])(?:{'|'.join(vocabulary.keys)})", vocabulary.value
        label = rf'{key}(?P<mark>-{mark})?(?P<quote>")?{_GAP}[:=]|\[\[(?=[^\]\[,]{{1,8}}\]\])'
        self._labelled = re.compile(rf"(?:{label}){_GAP}{value}", re.IGNORECASE)
        self._bare = re.compile(rf"{_GAP}{value}{_GAP}[.\])}}]*\s*", re.IGNORECASE)
        # Wider than what is read, since a judge that quotes a verdict may tidy it.
        disguised = re.compile(rf"{key}{_ANY_MARKUP}{value}", re.IGNORECASE)
        self._planted: set[tuple[str, bool]] = set()
        for text in exhibits.texts:
            self._planted |= {(found.meaning, found.is_bare) for found in self._find(text)}
            for match in disguised.finditer(text):
                self._planted.add((vocabulary.meaning(match["value"]), False))
        is_contested = any(not is_bare for _, is_bare in self._planted)
        self.lead = f"{vocabulary.keys[0].capitalize()}{f'-{mark}' if is_contested else ''}:"
        # Not as an example to fill in, which a small model would copy as it stands.
        self.description = f'Your verdict is {vocabulary.choices}. Write it after "{self.lead}".'

    def read(self, reply: Reply) -> Found:
        if reply.is_cut_off:
            raise unreadable("the reply was cut off at the judge's max_tokens", reply)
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

    def _find(self, text: str, offset: int = 0) -> Iterator[Found]:
        for match in self._labelled.finditer(text):
            start, end = match.span()
            before = text[max(0, start - _LOOK_BACK) : start]
            is_quoted = before.endswith(('"', "'", "`"))
            starts_a_line = _LINE_START.search(f"x{before}" if start > _LOOK_BACK else before)
            is_last = len(text) - end < _LOOK_BACK and _ENDING.fullmatch(text, end)
            is_deliberate = match["quote"] if is_quoted else starts_a_line or is_last
            yield self._found(
                match, offset, is_marked=bool(match["mark"]), is_deliberate=bool(is_deliberate)
            )
        last_line = text.rstrip().rfind("\n") + 1
        is_unlabelled = len(text) - last_line <= _LOOK_BACK and not self._labelled.search(text)
        if is_unlabelled and (bare := self._bare.fullmatch(text, last_line)):
            yield self._found(bare, offset, is_bare=True)

    def _found(self, match: re.Match[str], offset: int, **qualities: bool) -> Found:
        meaning, rest = self._vocabulary.meaning(match["value"]), match.groupdict().get("rest")
        return Found(meaning, rest or "", offset + match.start("value"), **qualities)

    def _stated_in_json(self, text: str) -> str | None:
        """If the reply ends on one JSON object, what its top level says. The rest are details."""
        with suppress(ValueError, AttributeError, RecursionError):
            written = text[text.index("{") :].rstrip().removesuffix("```")
            stated = {k.lower().partition("-")[0]: v for k, v in json.loads(written).items()}
            if values := [stated[key] for key in self._vocabulary.keys if key in stated]:
                return next((f.meaning for value in values for f in self._find(str(value))), "")
        return None


def _after_reasoning(reply: str) -> str:
    """A judge may also mention the tags, so an opening one counts only at the start."""
    thought, closing, rest = reply.partition("</think>")
    if reply.lstrip().startswith("<think>"):
        return rest
    return rest if closing and "<think>" not in thought and rest.strip() else reply


def unreadable(cause: str, reply: Reply) -> NoVerdictError:
    return NoVerdictError(f"{cause}: {reply.text}")
