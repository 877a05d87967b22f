"""Replaces personal data with placeholders, such as [EMAIL_1], in text and in JSON."""

import hashlib
import re
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from typing import Any

from driftline.core import exact_json
from driftline.derive.filters.personal_data import Finding, findings_in

PLACEHOLDER = re.compile(r"\[(EMAIL|PHONE|CARD|IBAN|SSN|IP|SECRET)_\d+\]")
_TELLING_NAME = re.compile(r"(?i)phone|mobile|\btel|passw|secret|token|key")
_LONGEST_CACHED = 2**16

_cached_findings = lru_cache(maxsize=256)(findings_in)
"""A system prompt is in every dialogue."""


class Redactor:
    """Serves one dialogue: a value gets the same placeholder wherever it occurs in it."""

    def __init__(self) -> None:
        self.placeholders: dict[tuple[str, str], str] = {}
        self.numbers_new_values = True
        self._counts: Counter[str] = Counter()

    def value(self, value: Any, name: str = "") -> Any:
        """Redacts JSON data. A member's `name` may be what shows that it is a password."""
        if isinstance(value, str):
            return self.text(value, name)
        if isinstance(value, dict):
            return {self._name(key): self.value(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item, name) for item in value]
        if type(value) is int and (text := self.text(str(value), name)) != str(value):
            return text
        return value

    def text(self, text: str, name: str = "") -> str:
        lead = f'{name}: "' if name and _TELLING_NAME.search(name) else ""
        whole = lead + text
        find = _cached_findings if len(whole) <= _LONGEST_CACHED else findings_in
        if not (found := [one for one in find(whole) if one.start >= len(lead)]):
            return text
        redacted = self._replaced(whole, found)[len(lead) :]
        if text.lstrip().startswith(("{", "[")) and not _is_json(redacted) and _is_json(text):
            return exact_json.dumps(self.value(exact_json.loads(text)))  # a number needed quotes
        return redacted

    def placeholder(self, kind: str, value: str) -> str:
        if (kind, value) not in self.placeholders:
            if not self.numbers_new_values:
                return f"[{kind}]"
            self._counts[kind] += 1
            self.placeholders[kind, value] = f"[{kind}_{self._counts[kind]}]"
        return self.placeholders[kind, value]

    def _name(self, name: str) -> str:
        return name if name.isidentifier() else self.text(name)

    def _replaced(self, text: str, found: list[Finding]) -> str:
        pieces, end = list[str](), 0
        for one in found:
            value = text[one.start : one.end]
            if one.kind in ("PHONE", "CARD", "IBAN"):  # however it is spaced
                value = "".join(filter(str.isalnum, value))[-10 if one.kind == "PHONE" else 0 :]
            value = value if one.kind == "SECRET" else value.casefold()
            pieces += text[end : one.start], self.placeholder(one.kind, value)
            end = one.end
        return "".join([*pieces, text[end:]])


class Pseudonyms(Redactor):
    """For ids and the like, which must stay equal across tables and distinct from each other."""

    def __init__(self, salt: bytes) -> None:
        super().__init__()
        self._salt = salt

    def placeholder(self, kind: str, value: str) -> str:
        return (
            f"[{kind}-{hashlib.blake2b(value.encode(), digest_size=8, key=self._salt).hexdigest()}]"
        )


def _is_json(text: str) -> bool:
    with suppress(ValueError):
        return exact_json.loads(text) is not None
    return False
