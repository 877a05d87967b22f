"""The `tool_match` scorer: matches a trajectory's tool calls to the gold calls, as in MatchTIR.

The authors' released matcher is greedy. This one finds the assignment with the highest total.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from driftline.core.records import Task, Turn, Verdict
from driftline.models.tool_calls import ToolCall, read_calls
from driftline.scorers.base import TRUNCATED, DirectScorer, Verdicts
from driftline.scorers.cases import Case
from driftline.scorers.columns import column
from driftline.scorers.marks import marked_or_whole
from driftline.scorers.words import f1, words
from driftline.sources.templates import as_text, parse_cell, without_nulls

_UNREADABLE = ToolCall("", {})


class ToolMatch(DirectScorer):
    calls: str | None = None

    @property
    def scores_turns(self) -> bool:
        return True

    def verdicts_on(self, case: Case) -> Verdicts:
        """Scores each turn. The trajectory gets the total credit over the longer list's length."""
        gold, turns = self.gold_calls(case.task), case.trajectory.turns
        made = {turn.turn: calls for turn in turns if (calls := calls_in(turn))}
        earned = match([call for calls in made.values() for call in calls], gold)
        credits = iter(earned)
        verdicts: Verdicts = {
            number: Verdict(fmean(next(credits) for _ in calls)) for number, calls in made.items()
        }
        total, possible, last = sum(earned), max(len(earned), len(gold)), turns[-1]
        if self._has_an_answer(case.task):
            possible += 1
            if last.turn not in made and not last.cut_off:
                given, wanted = words(marked_or_whole(last.reply)), words(case.task.answer)
                total += (overlap := f1(list(set(given)), list(set(wanted))))
                verdicts[last.turn] = Verdict(overlap)
        whole = Verdict(total / possible if possible else 1.0)
        return verdicts | {None: TRUNCATED if case.is_unfinished else whole}

    def columns_read(self, task: Task) -> Any:
        return column(task, "calls", self.calls, "gold_calls", "calls", "actions")

    def _read_gold(self, task: Task) -> list[ToolCall]:
        return self.gold_calls(task)

    def gold_calls(self, task: Task) -> list[ToolCall]:
        given = self.columns_read(task)
        given = parse_cell(task.answer if given is None else given)
        if not isinstance(given, list | dict):
            raise ValueError("it has no list of gold calls. Name their column in `calls`")
        return list(map(_gold_call, given if isinstance(given, list) else [given]))

    def _has_an_answer(self, task: Task) -> bool:
        """Whether there is a gold answer in words, and not just the calls in its column."""
        calls = self.columns_read(task)
        return bool(task.answer) and calls is not None and as_text(calls).strip() != task.answer


def match(made: Sequence[ToolCall], gold: Sequence[ToolCall]) -> list[float]:
    """Each made call's similarity to the gold call that it is assigned, or 0."""
    from scipy.optimize import linear_sum_assignment

    earned = [0.0] * len(made)
    if made and gold:
        table = [[similarity(call, wanted) for wanted in gold] for call in made]
        for row, place in zip(*linear_sum_assignment(table, maximize=True), strict=True):
            earned[row] = table[row][place]
    return earned


def similarity(call: ToolCall, gold: ToolCall) -> float:
    if call.name.casefold() != gold.name.casefold():
        return 0.0
    # A Parquet file gives each gold call a null for every argument that another has.
    given, wanted = without_nulls(call.arguments), without_nulls(gold.arguments)
    shared, either = given.keys() & wanted.keys(), given.keys() | wanted.keys()
    overlap = len(shared) / len(either) if either else 1.0
    equal = sum(_equal(given[name], wanted[name], call.is_untyped) for name in shared)
    return (1 + overlap + equal) / (2 + len(wanted))


def _equal(given: Any, wanted: Any, is_untyped: bool) -> bool:
    if is_untyped and not isinstance(wanted, str):
        is_same_text = given.strip().lower() == as_text(wanted)
        return is_same_text or bool(parse_cell(f"[{given}]") == [wanted])
    return isinstance(given, bool) == isinstance(wanted, bool) and bool(given == wanted)


def calls_in(turn: Turn) -> list[ToolCall]:
    try:
        return [] if turn.cut_off else read_calls(turn.reply)
    except ValueError:
        return [_UNREADABLE]


def _gold_call(given: Any) -> ToolCall:
    fields = given.get("function") or given if isinstance(given, dict) else None
    if isinstance(fields, dict) and isinstance(name := fields.get("name"), str) and name:
        keys = ("arguments", "kwargs", "parameters", "args")
        arguments = parse_cell(next((fields[key] for key in keys if fields.get(key)), {}))
        if isinstance(arguments, dict):
            return ToolCall(name, arguments)
    raise ValueError('each gold call needs a "name" and an object of "arguments"')
