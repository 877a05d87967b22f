"""Keeps plain text such as "<|im_end|>" from being taken for the control token of that name."""

import re
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from driftline.core.records import COMMON_TAGS, with_tags_escaped
from driftline.models.dialects.probes import TAG


class ControlTokens:
    """*Disguises* such text as a random placeholder, which no template or parser reads as a tag."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self.ids: dict[str, int] = {token.content: i for i, token in added if token.special}
        self.pattern = any_of(self.ids)
        # Delimiters include plain tags such as Qwen's <think>, which are disguised only in output.
        self._delimiter_ids = self.ids | {
            token.content: i
            for i, token in added
            if TAG.fullmatch(token.content)
            and (token.content in template or COMMON_TAGS.match(token.content))
        }
        self._delimiters = any_of(self._delimiter_ids)
        self._spellings = {i: text for text, i in self._delimiter_ids.items()}
        self.mark = uuid.uuid4().hex
        self._disguised = re.compile(rf"{self.mark}(\d+);")

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def disguise(self, value: Any) -> Any:
        """Replaces the text of special tokens with placeholders, in a string or in JSON data."""
        return _each_text(value, lambda text: self.pattern.sub(self._placeholder, text))

    def decode_disguised(self, ids: Sequence[int]) -> str:
        """Decodes ids, disguising any delimiter that was spelled out in ordinary tokens."""
        text = self.decode(ids)
        places = [place for place, token in enumerate(ids) if token in self._spellings]
        if len(self._delimiters.findall(text)) == len(places):
            return text
        ends = {len(self.decode(ids[: place + 1])) for place in places}
        return self._delimiters.sub(
            lambda m: m[0] if m.end() in ends else self._placeholder(m), text
        )

    def reveal(self, value: Any, *, escaped: bool = False) -> Any:
        """Undoes `disguise`. With `escaped`, the common form's tags come back escaped."""

        def spelling(match: re.Match[str]) -> str:
            text = self._spellings[int(match[1])]
            return with_tags_escaped(text) if escaped else text

        return _each_text(value, lambda text: self._disguised.sub(spelling, text))

    def _placeholder(self, match: re.Match[str]) -> str:
        return f"{self.mark}{self._delimiter_ids[match[0]]};"


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_each_text(key, change): _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
