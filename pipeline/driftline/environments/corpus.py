"""The corpus of the `search` environment: reads the user's passages and ranks them with BM25."""

import re
from collections.abc import Iterator, Sequence
from typing import Self

from pydantic import model_validator

from driftline.core.errors import BadInputError
from driftline.sources.kinds import Files
from driftline.sources.rows import validate_row
from driftline.sources.templates import columns_in, fill, usual_template

_TEXT = ("text", "contents", "content", "passage", "body")
_IDEOGRAPHS = r"\u3040-\u30ff\u3400-\u9fff"
_TERM = re.compile(rf"[{_IDEOGRAPHS}]|[^\W{_IDEOGRAPHS}]+")
"""Chinese and Japanese have no spaces, so each of their characters is a term."""


class Corpus(Files):
    shorthand = "files"

    text: str | None = None

    @model_validator(mode="after")
    def _check_text(self) -> Self:
        if self.text is not None and not columns_in(self.text):
            raise ValueError(f'text names no column. Write "{{{self.text}}}", with braces')
        return self

    def passages(self) -> Iterator[str]:
        row = None
        for row in self.read((*_TEXT, "title", *columns_in(self.text or ""))):
            validate_row(row)
            if (template := self.text or usual_template(row, _TEXT)) is None:
                raise row.error(
                    f"no column holds the passage. The row has {', '.join(row.values)}. Set "
                    "sample.environment.corpus.text to a template."
                )
            if not terms(passage := fill(template, row, "corpus.text")):
                raise row.error(f"the passage ({template}) has no words. Mend or remove the row.")
            title = "" if self.text else usual_template(row, ["title"]) or ""
            yield ": ".join(filter(None, (fill(title, row, "corpus.text"), passage)))
        if row is None:
            raise BadInputError(f"The corpus {self.files} has no rows. Point it at the passages.")


class Index:
    def __init__(self, passages: Sequence[str]) -> None:
        import bm25s

        self._passages, self._ranker = passages, bm25s.BM25()
        self._ranker.index(list(map(terms, passages)), show_progress=False)

    def search(self, query: str, count: int) -> list[str]:
        """The best `count` passages that share a term with the query. Ties keep corpus order."""
        if not (wanted := terms(query)):
            return []
        scores = self._ranker.get_scores(wanted)
        [found] = scores.nonzero()
        best = found[(-scores[found]).argsort(kind="stable")[:count]]
        return [self._passages[place] for place in best]


def terms(text: str) -> list[str]:
    return _TERM.findall(text.casefold())
