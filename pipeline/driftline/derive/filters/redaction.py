"""Replaces personal data with placeholders, such as [EMAIL_1], in text and in JSON."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from driftline.core import exact_json
from driftline.derive.filters.personal_data import Finding, findings_in, merged

PLACEHOLDER = re.compile(r"\[(EMAIL|PHONE|CARD|IBAN|SSN|IP|SECRET)_\d+\]")
_TELLING_NAME = re.compile(r"(?i)phone|mobile|\btel|passw|secret|token|key")
_LONGEST_CACHED = 2**16
_MOST_NAMED = 100
_NO_SECRETS = ("password", "string", "secret")

_cached_findings = lru_cache(maxsize=256)(findings_in)
"""A system prompt is in every dialogue."""


class Redactor:
    """Serves one dialogue: a value gets the same placeholder wherever it occurs in it."""

    def __init__(self, named: Mapping[str, str] | None = None) -> None:
        self.named = dict(named or {})
        """The kind of each value that only a name gave away, as `password` does."""
        self.placeholders: dict[tuple[str, str], str] = {}
        self.numbers_new_values = True
        self._counts: Counter[str] = Counter()

    def dialogue(self, value: Any) -> Any:
        """Like `value`, also where a value comes before the name that gives it away."""
        redacted = self.value(value)
        return self.value(value) if self.named else redacted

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
        found = find(whole)
        for one in (one for one in found if one.kind in ("SECRET", "PHONE")):
            if len(self.named) < _MOST_NAMED and not find(value := whole[one.start : one.end]):
                self.named[value] = one.kind
        if self.named:
            found = merged([*found, *self._named_in(whole)])
        if not (found := [one for one in found if one.start >= len(lead)]):
            return text
        redacted = self._replaced(whole, found)[len(lead) :]
        if text.lstrip().startswith(("{", "[")) and not _is_json(redacted) and _is_json(text):
            return exact_json.dumps(self.value(exact_json.loads(text)))  # a number needed quotes
        return redacted

    def placeholder(self, kind: str, value: str) -> str:
        if kind in ("PHONE", "CARD", "IBAN"):  # however it is spaced, and without a country code
            value = "".join(filter(str.isalnum, value))[-10 if kind == "PHONE" else 0 :]
        value = value if kind == "SECRET" else value.casefold()
        if (kind, value) not in self.placeholders:
            if not self.numbers_new_values:
                return f"[{kind}]"
            self._counts[kind] += 1
            self.placeholders[kind, value] = f"[{kind}_{self._counts[kind]}]"
        return self.placeholders[kind, value]

    def _named_in(self, text: str) -> Iterator[Finding]:
        for value, kind in self.named.items():
            if value in text and len(value) > 5 and value.lower() not in _NO_SECRETS:
                pattern = rf"(?:(?<![A-Za-z\d])|(?<=\\[nt])){re.escape(value)}(?![A-Za-z\d])"
                yield from (Finding(*one.span(), kind) for one in re.finditer(pattern, text))

    def _name(self, name: str) -> str:
        return name if name.isidentifier() else self.text(name)

    def _replaced(self, text: str, found: list[Finding]) -> str:
        pieces, end = list[str](), 0
        for one in found:
            pieces += text[end : one.start], self.placeholder(one.kind, text[one.start : one.end])
            end = one.end
        return "".join([*pieces, text[end:]])


class Pseudonyms(Redactor):
    """For ids and the like, which must stay equal across tables and distinct from each other."""

    def __init__(self, salt: bytes) -> None:
        super().__init__()
        self._salt = salt

    def text(self, text: str, name: str = "") -> str:
        self.named.clear()  # or the result would depend on what came before
        return super().text(text, name)

    def placeholder(self, kind: str, value: str) -> str:
        return (
            f"[{kind}-{hashlib.blake2b(value.encode(), digest_size=8, key=self._salt).hexdigest()}]"
        )


def _is_json(text: str) -> bool:
    with suppress(ValueError):
        return exact_json.loads(text) is not None
    return False
