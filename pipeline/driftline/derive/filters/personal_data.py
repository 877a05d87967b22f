"""Finds personal data and credentials in text: patterns propose, and libraries' rules confirm.

Presidio would do the same, but it imports spaCy and torch, and its check of e-mail addresses
fetches a list. No detector here uses the network.
"""

import ipaddress
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import NamedTuple

from driftline.core.secrets import AUTHORIZATION, KNOWN_FORMS, is_credential


class Finding(NamedTuple):
    start: int
    end: int
    kind: str


# In JSON that is quoted as text, the n of \n would pass for the first letter of what follows.
_ESCAPE = re.compile(r"""(?<!\\)\\++(?:[nrt]|u00[0-3][0-9a-fA-F]|(?=["']))""")
_LETTER = "A-Za-z\u00c0-\u024f\u0370-\u04ff"
_LOCAL = rf"[{_LETTER}\d_.+-]"
_EMAIL = re.compile(
    rf"(?<!{_LOCAL})[._+-]*+((?:[OoDd]')?{_LOCAL}++(?:@|%40)(?:[{_LETTER}\d-]++\.)+[{_LETTER}]{{2,}})"
)
_NO_MAILBOX = re.compile(r"git@.*|.*\.(?:png|jpe?g|gif|svg|webp|js|css|json)")
_START, _END = r"(?<![A-Za-z\d])(?<!\d[.-])", r"(?![A-Za-z\d]|[.-]\d)"
"""Not inside a word, or a longer number."""
_HAS_NUMBERS = re.compile(r"\d(?:[\d ().-]{5}|[A-Z ]{4}\d)|:[\da-fA-F]{0,4}:")
_CARD = re.compile(
    rf"{_START}((?:4\d|5[1-5]|2[2-7]|6[0245]|35)\d\d(?:[ -]?\d{{4}}){{3}}"
    rf"|3[47]\d\d[ -]?\d{{6}}[ -]?\d{{5}}){_END}"
)
_IBAN = re.compile(rf"{_START}([A-Z]{{2}}\d\d(?: ?[A-Z\d]{{4}}){{2,7}}(?: ?[A-Z\d]{{1,3}})?){_END}")
_SSN = re.compile(rf"{_START}(\d{{3}}-\d\d-\d{{4}}){_END}")
_IP = re.compile(
    rf"{_START}(?<!==)(?<!ersion )(\d{{1,3}}(?:\.\d{{1,3}}){{3}}(?!\.?\d)"
    r"|[23fF][\da-fA-F]{3}(?::[\da-fA-F]{0,4}){2,7}(?![A-Za-z\d]))"
)
_PHONE = re.compile(
    rf"{_START}((?:\+?1[ .-]?)?(?:\(\d{{3}}\) ?|\d{{3}}[.-])\d{{3}}[ .-]\d{{4}}){_END}"
)
_WORLD_PHONE = re.compile(
    rf"{_START}(\+\d(?:[ .-]?\(?\d\)?){{6,14}}|\(?0\d{{1,4}}\)?(?: \d{{2,8}}){{1,4}}"
    rf"|\d{{3}} \d{{3}} \d{{4}}){_END}"
)
_NAMED_PHONE = re.compile(
    r"(?i)(?:phone|mobile|\btel)(?:[ _]?(?:number|no))?(?: is)?\W{1,6}?"
    r"(\+?\d(?:[ .-]?\d){6,14})(?!\d)"
)
_REGIONS = ("US", "GB", "DE", "FR", "IN", "AU")
_LONG_WORD = re.compile(r"[A-Za-z\d_+/=.:@%-]{16,}")
_PRIVATE_KEY = re.compile(
    r"(-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----[^-]*+(?:-(?!----)[^-]*+)*+"
    r"(?:-----END[A-Z ]*-----)?)"
)
_URL_PASSWORD = re.compile(r"://[^\s/:@]{0,200}:([^\s/]{1,200})@")
_NAMED_SECRET = re.compile(
    r"""(?i)(?<![\w-])(?P<name>[\w-]{0,40}(?:password|passwd|secret|token|key))"""
    r"""(?: is|["'\s]{0,9}[:=])\s*+(?:"""
    r"""(?P<quote>["'])(?![<{$\[])(?P<quoted>[^\n]{3,200}?\S) *(?:(?P=quote)|\Z)"""
    # Without quotes or a digit, it may be prose or code.
    r"""|(?=[^\s"',;&]{0,200}\d)(?P<bare>[^\s"',;&(){}<>\[\]]{5,200}[^\s"',;&(){}<>\[\].])"""
    r"""(?![\w(\[]))"""
)
_WINDOW = 1024
"""A long word is searched in overlapping pieces, since some patterns take quadratic time."""
_SECRET_WORDS = ("passw", "secret", "token", "key")
_REST_OF_A_KEY = re.compile(r"[A-Za-z\d_+=-]*(?:\.[A-Za-z\d_+=-]{8,})*")
_NOISY = ("ArtifactoryDetector", "BasicAuthDetector", "IPPublicDetector")
"""The first takes any word that starts with APE for a key. We have our own of the others."""


def findings_in(text: str) -> list[Finding]:
    if "\\" in text:
        text = _ESCAPE.sub(lambda escape: " " * len(escape[0]), text)
    return merged(_candidates(text))


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """In order. Of two that overlap, the earlier is stretched over both."""
    found: list[Finding] = []
    for one in sorted(findings, key=lambda one: (one.start, -one.end)):
        if found and one.start < found[-1].end:
            found[-1] = found[-1]._replace(end=max(one.end, found[-1].end))
        else:
            found.append(one)
    return found


def _candidates(text: str) -> Iterator[Finding]:
    """A cheap test comes before each pattern, since most text has nothing of its kind."""

    def matches(
        pattern: re.Pattern[str], kind: str, holds: Callable[[str], object] = bool
    ) -> Iterator[Finding]:
        for one in pattern.finditer(text):
            value = one[1]
            while value and not holds(value):  # the pattern may have taken in what follows
                value = value.rpartition(" ")[0]
            if value:
                yield Finding(one.start(1), one.start(1) + len(value), kind)

    if "@" in text or "%40" in text:
        yield from matches(_EMAIL, "EMAIL", lambda address: not _NO_MAILBOX.fullmatch(address))
    if _HAS_NUMBERS.search(text):
        from stdnum import iban
        from stdnum.us import ssn

        yield from matches(_CARD, "CARD", _is_card_number)
        yield from matches(_IBAN, "IBAN", iban.is_valid)
        yield from matches(_SSN, "SSN", ssn.is_valid)
        yield from matches(_IP, "IP", _is_address)
        yield from matches(_PHONE, "PHONE")
        yield from matches(_WORLD_PHONE, "PHONE", _is_phone_number)
        yield from matches(_NAMED_PHONE, "PHONE")
    if "PRIVATE KEY" in text:
        yield from matches(_PRIVATE_KEY, "SECRET")
    if any(map(text.lower().__contains__, _SECRET_WORDS)):
        for one in _NAMED_SECRET.finditer(text):
            group = "quoted" if one["quote"] else "bare"
            if is_credential(one["name"], one[group]):
                yield Finding(*one.span(group), "SECRET")
    if "://" in text:
        yield from matches(_URL_PASSWORD, "SECRET")
    if max(map(len, text.split()), default=0) >= 12:
        yield from matches(AUTHORIZATION, "SECRET")
        for word in _LONG_WORD.finditer(text):
            yield from () if word[0].isalpha() and word[0].islower() else _keys(text, *word.span())


def _keys(text: str, start: int, end: int) -> Iterator[Finding]:
    """The keys in one word that their form gives away. A pattern may match only a key's start."""
    for pattern in _key_patterns():
        at = start
        while at < end:
            key = pattern.search(text, at, min(at + _WINDOW, end))
            if key is None:
                at = end if at + _WINDOW >= end else at + _WINDOW // 2
            elif key.start() > start and text[key.start() - 1].isalnum():
                at = key.end()
            elif rest := _REST_OF_A_KEY.match(text, key.end(), end):
                yield Finding(key.start(), at := rest.end(), "SECRET")


@cache
def _key_patterns() -> list[re.Pattern[str]]:
    """Only the plug-ins' patterns, since their own checks may send a key to its service."""
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class

    plugins = get_mapping_from_secret_type_to_class().values()
    lists = (getattr(one, "denylist", ()) for one in plugins if one.__name__ not in _NOISY)
    # The others need a name or a space beside the key, which one word never has.
    own = [p for patterns in lists for p in patterns if not p.flags & re.I or "xox" in p.pattern]
    return [KNOWN_FORMS, *own]


def _is_card_number(text: str) -> bool:
    from stdnum import luhn

    return len(digits := re.sub(r"\D", "", text)) >= 15 and bool(luhn.is_valid(digits))


def _is_address(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return not (address.is_loopback or address.is_unspecified or address.is_reserved)


def _is_phone_number(text: str) -> bool:
    import phonenumbers

    if sum(map(str.isdecimal, text)) < 9:
        return False
    # With a country code and spaces, it is meant as one even if no such line exists.
    is_spelt = text.startswith("+") and not text[1:].isdecimal()
    holds = phonenumbers.is_possible_number if is_spelt else phonenumbers.is_valid_number
    try:
        return any(holds(phonenumbers.parse(text, region)) for region in _REGIONS)
    except phonenumbers.NumberParseException:
        return False
