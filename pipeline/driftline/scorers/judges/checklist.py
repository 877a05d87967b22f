"""The `checklist` judge: weighted yes/no items with prerequisites, as in CM2."""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate, groupby, pairwise
from typing import Any, Literal

from pydantic import Field, TypeAdapter, ValidationError, field_validator, model_validator

from driftline.core.concurrency import together
from driftline.core.records import Message, Task, Turn, Verdict
from driftline.core.spec import Spec
from driftline.scorers.base import TRUNCATED, Scored, Verdicts
from driftline.scorers.cases import Case
from driftline.scorers.columns import column
from driftline.scorers.judges.asking import NoVerdictError
from driftline.scorers.judges.base import Judge
from driftline.scorers.judges.cache import JudgeSession
from driftline.scorers.judges.fences import FencedTexts
from driftline.scorers.judges.verdicts import VerdictParser, VerdictSyntax
from driftline.sources.templates import parse_cell, without_nulls

_YES_OR_NO = VerdictSyntax(
    keys=("verdict", "answer"),
    value=r"(?P<value>yes|no|true|false)\b(?! ?(?:/|or (?:yes|no)\b))",
    meaning=lambda word: "yes" if word.lower() in ("yes", "true") else "no",
    choices="yes or no",
)


class Item(Spec):
    question: str = Field(min_length=1)
    id: str | None = None
    weight: float = Field(default=1.0, gt=0)
    requires: list[str] = []
    required: bool = False
    turn: int | None = Field(default=None, ge=1)
    """The user turn whose answer the item is about. None means the whole dialogue."""

    @model_validator(mode="before")
    @classmethod
    def _text_is_the_question(cls, given: Any) -> Any:
        # A table gives a null to each field that another item has.
        return {"question": given} if isinstance(given, str) else without_nulls(given)


Items = dict[str, Item]
"""Checklist items by id, sorted so that prerequisites come first."""


class Checklist(Judge):
    items: list[Item] | str = "{checklist}"
    per: Literal["turn", "trajectory"] = "trajectory"

    @field_validator("items", mode="before")
    @classmethod
    def _is_consistent(cls, given: Any) -> Any:
        if not isinstance(given, str):
            _sections(given)
        return given

    def columns_read(self, task: Task) -> Any:
        return column(task, "items", self.items) if isinstance(self.items, str) else None

    async def judge(self, session: JudgeSession, cases: Sequence[Case]) -> Scored:
        return Scored(await together(self._verdicts(session, case) for case in cases))

    def _read_gold(self, task: Task) -> dict[int | None, Items]:
        is_column = isinstance(self.items, str)
        return _sections(parse_cell(self.columns_read(task)) if is_column else self.items)

    async def _verdicts(self, session: JudgeSession, case: Case) -> Verdicts:
        if case.is_unfinished:
            return {None: TRUNCATED}
        sections, paid = self._read_gold(case.task), dict[int, list[str]]()
        earned = dict.fromkeys((turn.turn for turn in case.trajectory.turns), 0.0)
        try:
            for user_turn, items in sections.items():
                steps = _answers_to(case, user_turn)
                met, payments = await self._check_items(session, case, items, steps)
                total = sum(item.weight for item in items.values())
                for name, number in payments.items():
                    # Divided by all sections, so that stopping early cannot raise the score.
                    earned[number] += items[name].weight / total / len(sections)
                    paid.setdefault(number, []).append(name)
                if any(item.required and name not in met for name, item in items.items()):
                    break
        except NoVerdictError as failure:
            return {None: failure.verdict}
        everything = [name for names in paid.values() for name in names]
        whole: Verdicts = {None: _earning(sum(earned.values()), everything)}
        by_turn: Verdicts = {n: _earning(value, paid.get(n, [])) for n, value in earned.items()}
        return (by_turn if self.scores_turns else {}) | whole

    async def _check_items(
        self, session: JudgeSession, case: Case, items: Items, steps: list[Turn]
    ) -> tuple[set[str], dict[str, int]]:
        """Returns the items that were met, and for those that earn credit, the turn that did."""
        met: set[str] = set()
        payments: dict[str, int] = {}
        for step in steps if self.scores_turns else steps[-1:]:
            shown, unmet = case.up_to(step), [name for name in items if name not in met]
            answers = await together(self._holds(session, case, shown, items[n]) for n in unmet)
            for answer in answers:
                if isinstance(answer, NoVerdictError):
                    raise answer
            newly = [name for name, holds in zip(unmet, answers, strict=True) if holds]
            for name in newly:
                # Judged once, at the end, there is no earlier step for a prerequisite to be met in.
                if set(items[name].requires) <= (met if self.scores_turns else payments.keys()):
                    payments[name] = step.turn
            met.update(newly)
        return met, payments

    async def _holds(
        self, session: JudgeSession, case: Case, shown: Sequence[Message], item: Item
    ) -> bool | NoVerdictError:
        """Asks about one item. A failure is returned, since raising would cancel paid calls."""
        exhibits = FencedTexts(case.tools, the_conversation=shown)
        parser = VerdictParser(_YES_OR_NO, exhibits)
        # The item comes last, so that an engine's prefix cache serves all the others.
        text = (
            f"Answer a question about the assistant's part in a conversation.\n\n{exhibits}\n\n"
            f"The question: {item.question}"
        )
        try:
            return (await session.ask(self.question(text, parser), parser.read)).meaning == "yes"
        except NoVerdictError as failure:
            return failure


def _earning(value: float, names: list[str]) -> Verdict:
    return Verdict(round(value, 12), detail=f"paid: {', '.join(names) or 'nothing'}")


def _answers_to(case: Case, user_turn: int | None) -> list[Turn]:
    """The policy's turns between this user message and the next. None gives all turns."""
    turns, places = case.trajectory.turns, case.places
    roles = [message["role"] for message in case.trajectory.messages]
    asked = ("user" in roles[a:b] for a, b in pairwise(places))
    numbers = accumulate(asked, initial=1)
    return [turn for turn, n in zip(turns, numbers, strict=True) if user_turn in (None, n)]


def _sections(given: Any) -> dict[int | None, Items]:
    """Validates a checklist and groups its items by user turn, or under None. Raises ValueError."""
    try:
        items = TypeAdapter(list[Item]).validate_python(given)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, (*first["loc"], first.get("ctx", {}).get("key", "")))).strip(".")
        raise ValueError(
            f"the checklist is not a list of items ({place}: {first['msg']})"
        ) from None
    if not items or len({item.turn is None for item in items}) > 1:
        raise ValueError("a checklist needs items, and either all or none of them name a `turn`")
    if any(item.required and item.turn is None for item in items):
        raise ValueError("`required` guards the later turns, so it needs items that name a `turn`")
    named = [(item.id or str(number), item) for number, item in enumerate(items, start=1)]
    named.sort(key=lambda entry: entry[1].turn or 0)
    by_turn = groupby(named, lambda entry: entry[1].turn)
    return {turn: _by_prerequisites(list(part)) for turn, part in by_turn}


def _by_prerequisites(named: list[tuple[str, Item]]) -> Items:
    items = dict(named)
    if len(items) < len(named):
        raise ValueError("two items of the checklist have the same id")
    if unknown := [name for item in items.values() for name in item.requires if name not in items]:
        raise ValueError(f"an item requires '{unknown[0]}', and none of its turn has that id")
    try:
        order = TopologicalSorter({name: item.requires for name, item in items.items()})
        return {name: items[name] for name in order.static_order()}
    except CycleError as error:
        raise ValueError(f"the items {', '.join(error.args[1][1:])} require each other") from None
