"""Notices a verifier that rejects right answers, which otherwise looks like a weak policy."""

import re
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import islice

from driftline.core.records import without_reasoning
from driftline.scorers.base import Scorer, Verifier
from driftline.scorers.cases import Case
from driftline.scorers.math.gold import read_gold
from driftline.scorers.math.numbers import DIGITS, plain_number
from driftline.store.artifacts import Rows

_NUMBER = re.compile(rf"(?<![\d.])(?:(?<![\w)])-)?(?:{DIGITS})", re.ASCII)
_MOST_SHARDS, _MOST_REPLIES = 16, 2000
_FEWEST, _MANY = 3, 0.25
_ENDING = 200
"""The characters at a reply's end that are searched. A wrong solution often passes the number."""


def suspect_rejections(
    name: str, scorer: Scorer, shards: Iterable[tuple[list[Case], Rows]]
) -> str | None:
    """A warning if many of the first rejected replies end with the gold answer's number."""
    if not isinstance(scorer, Verifier):
        return None
    rejected = (one for shard in islice(shards, _MOST_SHARDS) for one in _rejected(scorer, *shard))
    seen = list(islice(rejected, _MOST_REPLIES))
    suspects = [case for case, has_the_number in seen if has_the_number]
    if len(suspects) < max(_FEWEST, _MANY * len(seen)):
        return None
    first = suspects[0]
    return (
        f"Of {len(seen)} replies that the scorer {name} rejected, {len(suspects)} contain the gold "
        f"answer's number, so it may misread the gold answers or the replies. The first is "
        f"{first.trajectory.trajectory_id}, whose gold answer is {first.task.answer[-80:]!a}. Read "
        "it with `driftline show`, and mend the answers or the scorer."
    )


def _rejected(scorer: Scorer, cases: list[Case], scores: Rows) -> Iterator[tuple[Case, bool]]:
    """Those whose gold answer has one number, and a number that the prompt does not give."""
    wholes = (row for row in scores if row["turn"] is None and row["status"] in ("ok", "no_answer"))
    failed = {row["trajectory_id"] for row in wholes if row["value"] < scorer.passing}
    for case in cases:
        if case.trajectory.trajectory_id in failed:
            wanted = _numbers(read_gold(case.task.answer).amount.value[: _ENDING + 1])
            if len(wanted) == 1 and not wanted & _numbers(case.task.prompt):
                reply = without_reasoning(case.trajectory.turns[-1].reply)
                yield case, wanted <= _numbers(reply[-_ENDING:])


def _numbers(text: str) -> set[Fraction | None]:
    return {plain_number(found[0]) for found in _NUMBER.finditer(text)}
