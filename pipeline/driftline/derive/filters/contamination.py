"""Finds the questions of evaluation sets inside other text, by the runs of words they share."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain

from driftline.core.errors import BadInputError
from driftline.core.logs import as_message
from driftline.derive.filters.words import words_of
from driftline.derive.statistics import ngrams
from driftline.sources import column_names
from driftline.sources.kinds import Released, ReleasedRow, SourceSection
from driftline.sources.rows import Row, validate_row
from driftline.sources.templates import as_template, columns_in, usual_template
from driftline.store.lookups import Lookups

_RUN = 6
_SURELY_QUOTED = 30
"""So many shared runs are a quotation, even if they are less than half of a long question."""
_FEW_QUESTIONS, _TEMPLATE_SHARE = 5, 0.1
"""A run in more of a set's questions than both of these is the set's template, and is ignored."""


class EvaluationSet(SourceSection):
    prompt: str | None = None

    def questions(self, lookups: Lookups) -> list[str]:
        source = self.source
        if isinstance(source, Released) and not source.split:
            source = source.model_copy(update={"split": "holdout"})
        known = [*column_names.PROMPT, "messages", *columns_in(as_template(self.prompt or ""))]
        if not (found := list(map(self._question, source.rows(lookups, known)))):
            raise BadInputError("filter.contamination names a set without rows. Remove or mend it.")
        return found

    def _question(self, row: Row) -> str:
        if isinstance(row, ReleasedRow):
            return row.task.prompt
        validate_row(row)
        usual = column_names.prompt_template(row) or usual_template(row, ["messages", "text"])
        if not (template := as_template(self.prompt or "") or usual):
            raise row.error(
                f"no column holds the question. The row has {', '.join(row.values)}. In "
                "filter.contamination, write {source: FILE, prompt: COLUMN}."
            )
        messages = map(as_message, column_names.read_prompt(template, row, "filter.contamination"))
        return "\n".join(message["content"] for message in messages if message["role"] == "user")


class Questions:
    """A text holds a question if it has over half of its runs. A shorter one must equal it."""

    def __init__(self, sets: Iterable[list[str]]) -> None:
        self._short: set[tuple[str, ...]] = set()
        self._owners: dict[tuple[str, ...], list[int]] = defaultdict(list)
        self._needed: list[int] = []
        for questions in sets:
            words = set(map(tuple, map(words_of, questions)))
            self._short |= {question for question in words if 0 < len(question) < _RUN}
            for runs in _telling_runs(words):
                for run in runs:
                    self._owners[run].append(len(self._needed))
                self._needed.append(min(len(runs) // 2 + 1, _SURELY_QUOTED))
        self._runs = frozenset(self._owners)

    def is_in(self, text: str, *, is_prompt: bool) -> bool:
        words = words_of(text)
        if len(words) < _RUN:
            return is_prompt and tuple(words) in self._short
        shared = self._runs.intersection(ngrams(words, _RUN))
        counts = Counter(chain.from_iterable(self._owners[run] for run in shared)) if shared else {}
        return any(count >= self._needed[question] for question, count in counts.items())


def _telling_runs(questions: set[tuple[str, ...]]) -> Iterator[set[tuple[str, ...]]]:
    runs = [set(ngrams(words, _RUN)) for words in questions]
    counts, most = Counter(chain(*runs)), max(_FEW_QUESTIONS, _TEMPLATE_SHARE * len(runs))
    return ({run for run in own if counts[run] <= most} or own for own in runs)
