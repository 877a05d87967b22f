"""Finds the credentials in settings, and keeps them out of all that is stored or printed.

Stored settings are redacted by their names and forms. Messages are redacted by the values that
this process has been told of, since a server or a library may quote a key in any words.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

REDACTED = "REDACTED"
_SHORTEST = 6
"""Shorter keys are placeholders, such as EMPTY, and would match ordinary words."""

_SURE_NAME = (
    r"(?:api|access|secret|private|subscription)[_-]?key|(?:hf|hub|api|access|auth|refresh|bearer)"
    r"[_-]?token|client[_-]?secret|password|passwd|authorization|cookie|credentials?"
)
_SURE = re.compile(rf"(?i)(?:{_SURE_NAME})$")
_HEADERS = re.compile(r"(?i)headers$")
# A game may have a `secret` and a template a `bos_token`, so with these names the value decides.
_POSSIBLE = re.compile(r"(?i)(?:^|[^a-z])(?:key|token|secret|auth|sig|signature)$")
_RANDOM = re.compile(r"(?![a-z_.]+$)[\w.+/=~%-]{12,}")
KNOWN_FORMS = re.compile(r"(?a)\b(?:sk-|hf_|gsk_|github_pat_|AIza)(?=[\w-]{0,99}[\dA-Z])[\w-]{16,}")
_BEARER = re.compile(r"(?<=\bBearer )[\w.+/=~-]{12,}")
_USER_AND_PASSWORD = re.compile(r"(?<=://)[^/\s@]+(?=@)")
_ASSIGNED = re.compile(
    r"""(?<![\w-])(?:(--[\w-]+) +|([\w-]+)(?:=|["']?: *))["']?(?=([^\s&"',;}]+))"""
)

_told: set[str] = set()


def redacted(settings: Any) -> Any:
    """A copy of settings as plain data, with each credential replaced."""
    return _replaced(settings, lambda _: REDACTED)


def remember(settings: Any) -> None:
    """Notes the credentials among these settings, for `hidden`."""

    def note(secret: str) -> str:
        _told.update(part for part in (secret, secret.split()[-1]) if len(part) >= _SHORTEST)
        return secret

    _replaced(settings, note)


def hidden(text: str) -> str:
    """A message without the credentials that `remember` was told of."""
    for secret in sorted(_told, key=len, reverse=True):
        text = text.replace(secret, "[key]")
    return text


def is_credential(name: str, value: str) -> bool:
    if not value.strip() or value == REDACTED:
        return False
    return bool(_SURE.search(name) or (_POSSIBLE.search(name) and _RANDOM.fullmatch(value)))


def _replaced(value: Any, replace: Callable[[str], str], name: str = "") -> Any:
    if isinstance(value, Mapping):
        are_headers = _HEADERS.search(name)
        return {
            key: _replaced(item, replace, "authorization" if are_headers else str(key))
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):  # in a command, a flag names the word after it
        flags = (one if isinstance(one, str) and one.startswith("--") else name for one in value)
        return [
            _replaced(item, replace, flag)
            for item, flag in zip(value, [name, *flags], strict=False)
        ]
    if not isinstance(value, str):
        return value
    is_header = "headers." in name.lower()  # in an override's dotted key
    if is_credential("authorization" if is_header else name, value):
        return replace(value)
    return _in_text(value, replace)


def _in_text(text: str, replace: Callable[[str], str]) -> str:
    """In a URL or a command line."""
    for pattern in (KNOWN_FORMS, _BEARER, _USER_AND_PASSWORD):
        text = pattern.sub(lambda found: replace(found[0]), text)
    for found in reversed(list(_ASSIGNED.finditer(text))):
        name, value = found[1] or found[2], found[3]
        if is_credential(name, value) and _RANDOM.fullmatch(value):
            text = text[: found.start(3)] + replace(value) + text[found.end(3) :]
    return text
