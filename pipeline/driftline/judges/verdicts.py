"""Reading a judge's verdict out of its reply, and never one that it only quotes.

A verdict that the judged text also spells could be an echo, so it counts only under a label that
holds the fences' mark. The judge is asked for that label whenever the text spells any verdict.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from driftline.judges.asking import NoVerdictError, Reply
from driftline.judges.fences import Exhibits
from driftline.records import without_reasoning

_GAP = r"""[\s*_"'`\[(\\]{0,12}"""
_LINE_START = re.compile(r"""(?:^|\n)[\s*#_-]{0,12}(?:(?:final|overall|my) )?$|(?<!\\)"$""", re.I)
_CODE_FENCE = re.compile(r"\A\s*```(?:json)?|```\s*\Z")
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
    """It has a line or a JSON key to itself, and is not a phrase in the reasons."""


class VerdictForm:
    def __init__(self, vocabulary: Vocabulary, exhibits: Exhibits) -> None:
        self._vocabulary = vocabulary
        # In letters, since a digit in the label would be taken for a token of the score.
        mark = exhibits.mark[:8].translate(str.maketrans("0123456789", "ghjkmnpqrs"))
        label = rf"(?<![a-z])(?:{'|'.join(vocabulary.keys)})(?P<mark>-{mark})?{_GAP}[:=]"
        self._labelled = re.compile(rf"(?:{label}|\[\[){_GAP}{vocabulary.value}", re.IGNORECASE)
        self._bare = re.compile(rf"{_GAP}{vocabulary.value}{_GAP}[.\])]*\s*", re.IGNORECASE)
        self._planted = {
            (f.meaning, f.is_bare) for text in exhibits.texts for f in self._find(text)
        }
        is_contested = any(not is_bare for _, is_bare in self._planted)
        self.lead = f"{vocabulary.keys[0].capitalize()}{f'-{mark}' if is_contested else ''}:"
        # Not as an example to fill in, which a small model would copy as it stands.
        self.description = f'Your verdict is {vocabulary.choices}. Write it after "{self.lead}".'

    def read(self, reply: Reply) -> Found:
        if reply.is_cut_off:
            raise unreadable("the reply was cut off at the judge's max_tokens", reply)
        text = without_reasoning(reply.text)
        offset = reply.text.rfind(text)
        every = list(self._find(text, offset))
        if (stated := self._stated_in_json(text)) is not None:
            every = [f for f in every if f.is_deliberate and f.meaning == stated]
        own = [f for f in every if f.is_marked or (f.meaning, f.is_bare) not in self._planted]
        if not own:
            quoted = "the reply's only verdict is one that the judged text contains"
            raise unreadable(quoted if every else "the reply gives no verdict", reply)
        return max(own, key=lambda found: (found.is_marked, found.is_deliberate, found.at))

    def _find(self, text: str, offset: int = 0) -> Iterator[Found]:
        labelled = list(self._labelled.finditer(text))
        bare = None if labelled or len(text) > _LOOK_BACK else self._bare.fullmatch(text)
        for match in [bare] if bare else labelled:
            groups, start = match.groupdict(), match.start()
            before = text[max(0, start - _LOOK_BACK) : start]
            yield Found(
                meaning=self._vocabulary.meaning(groups["value"]),
                rest=(groups.get("rest") or "").strip(),
                at=offset + match.start("value"),
                is_bare=bare is not None,
                is_marked=bool(groups.get("mark")),
                is_deliberate=bool(
                    _LINE_START.search(f"x{before}" if start > _LOOK_BACK else before)
                ),
            )

    def _stated_in_json(self, text: str) -> str | None:
        """If the reply is one JSON object, what its top level says. Inner objects are details."""
        with suppress(ValueError, AttributeError, RecursionError):
            for key, value in json.loads(_CODE_FENCE.sub("", text)).items():
                if key.lower().partition("-")[0] in self._vocabulary.keys:
                    return next((f.meaning for f in self._find(str(value))), "")
        return None


def unreadable(cause: str, reply: Reply) -> NoVerdictError:
    return NoVerdictError(f"{cause}: {reply.text}")
