"""Finds the credentials in settings, and keeps them out of all that is stored or printed.

Stored settings are redacted by their names and forms. Messages are redacted by the values that
this process has been told of, since a server or a library may quote a key in any words.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

REDACTED = "REDACTED"
KNOWN_FORMS = re.compile(r"(?a)\b(?:sk-|hf_|gsk_|github_pat_|AIza)(?=[\w-]{0,99}[\dA-Z])[\w-]{16,}")
AUTHORIZATION = re.compile(r"\b(?:Bearer|Basic) (?![A-Za-z][a-z-]*(?![\w+/=]))([\w.+/=~-]{12,})")

_SURE = re.compile(
    r"(?i)(?:(?:api|access|secret|private|subscription)[_-]?key|client[_-]?secret|passw(?:or)?d"
    r"|(?:hf|hub|api|access|auth|refresh|bearer|session)[_-]?token|authorization|cookie"
    r"|credentials?|headers(?:\..+)?)$"
)
# A game may have a `secret` and a template a `bos_token`, so with these names the value decides.
_POSSIBLE = re.compile(
    r"(?i:(?:^|[^a-z])(?:key|token|secret|auth|sig|signature)$)|[a-z](?:Key|Token|Secret)$"
)
_RANDOM = re.compile(r"(?![a-z_.]+$|[<\[{])\S{12,}")
_SUSPECT = re.compile(r"(?i)(?:^|\.)token$|secret$")
_NEVER_STORED = re.compile(rf"{_SUSPECT.pattern}|(?:^|\.)hook$")
"""A hook's URL often has a secret in its path."""
_ORDINARY = re.compile(r".{,5}|[A-Za-z][a-z]{,14}|\d{,7}|[\d.-]+[.-]\d+|.* .*|application/\S+")
"""Such as `ollama`, or a header's date. Hiding them would garble messages and replies."""

_URL = re.compile(r"[\w+]+://\S+")
_USER_AND_PASSWORD = re.compile(r"(?<=://)([^/\s]+)(?=@)")
_ASSIGNED = re.compile(
    r"""(?<![\w-])(?:(--[\w-]+) +|([\w-]+)(?:=|["']?: *))["']?(?=([^\s&"',;}]+))"""
)

_told: set[str] = set()


def without_credentials(settings: Any) -> Any:
    """The settings that decide a result. Prompts and conditions stay whole, whatever they hold."""
    return _Search(lambda _: REDACTED, None).of(settings)


def redacted(settings: Any) -> Any:
    """The settings as they may be stored or shown: also without what only may be a credential."""
    return _Search(lambda _: REDACTED, _NEVER_STORED).of(settings)


def remember(settings: Any) -> None:
    """Notes the credentials among these settings, for `hidden`."""

    def note(secret: str) -> str:
        parts = (secret, *re.split("[ :]", secret))  # without its scheme, or its user
        _told.update(part for part in parts if not _ORDINARY.fullmatch(part))
        return secret

    _Search(note, _SUSPECT).of(settings)


def hidden(text: str) -> str:
    """A message without the credentials that `remember` was told of."""
    for secret in sorted(_told, key=len, reverse=True):
        text = text.replace(secret, "[key]")
    return text


def is_credential(name: str, value: str) -> bool:
    if not value.strip() or value == REDACTED:
        return False
    return bool(_SURE.search(name) or (_POSSIBLE.search(name) and _RANDOM.fullmatch(value)))


@dataclass(frozen=True)
class _Search:
    replace: Callable[[str], str]
    suspects: re.Pattern[str] | None
    """More names whose values are replaced. With any, all text is searched too."""

    def of(self, value: Any, name: str = "") -> Any:
        if isinstance(value, Mapping):
            are_headers = name.lower().endswith("headers")
            return {k: self.of(v, "headers" if are_headers else str(k)) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [
                self._word(word, before, name)
                for before, word in zip([None, *value], value, strict=False)
            ]
        if type(value) not in (str, int):
            return value
        text = str(value)
        if is_credential(name, text) or (self.suspects and text and self.suspects.search(name)):
            return self.replace(text)
        is_searched = self.suspects or name == "command" or _URL.fullmatch(text)
        is_searched = is_searched or KNOWN_FORMS.fullmatch(text) or AUTHORIZATION.fullmatch(text)
        return self._in_text(text) if is_searched and isinstance(value, str) else value

    def _word(self, word: Any, before: Any, name: str) -> Any:
        """In a command, a flag names the word after it."""
        is_flagged = isinstance(before, str) and before.startswith("--") and "=" not in before
        if is_flagged and isinstance(word, str) and is_credential(before, word):
            return self.replace(word)
        return self.of(word, name)

    def _in_text(self, text: str) -> str:
        text = KNOWN_FORMS.sub(lambda found: self.replace(found[0]), text)
        for pattern in (AUTHORIZATION, _USER_AND_PASSWORD):
            for found in reversed(list(pattern.finditer(text))):
                text = text[: found.start(1)] + self.replace(found[1]) + text[found.end(1) :]
        for found in reversed(list(_ASSIGNED.finditer(text))):
            name, value = found[1] or found[2], found[3]
            is_prose = ":" in found[0] and not _RANDOM.fullmatch(value)
            if is_credential(name, value) and not is_prose:
                text = text[: found.start(3)] + self.replace(value) + text[found.end(3) :]
        return text
