"""TraceCodegen: trains on each distinct program, as far as `program_trace` found it right."""

import ast
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import polars as pl

from driftline.core.records import Message, Trajectory
from driftline.derive.outcomes import sft_drop_reason
from driftline.methods.rewrites import Original, Rewriter, Workbench
from driftline.models.chat import Chat
from driftline.scorers.base import Scorer
from driftline.scorers.program_trace import ProgramTrace, program_in, statements_of


class TraceCodegen(Rewriter):
    takes_failures: ClassVar[bool] = True

    def problems(self, outcome: Scorer, metric: Scorer) -> Iterator[str]:
        if not isinstance(outcome, ProgramTrace):
            yield "it needs a scorer of the kind program_trace. Name one in weigh.scorer"

    def drop_reason(self, passing: float) -> pl.Expr:
        return sft_drop_reason(None)

    def rewrite(self, originals: Sequence[Original], bench: Workbench) -> list[Trajectory | str]:
        programs = [_kept(one) for one in originals]
        made: dict[int, Trajectory | str] = {}
        seen = set[tuple[str, ...]]()
        # Whole programs come first, and then the longest parts, so a prefix finds what it begins.
        ranks = [(not is_whole, -len(statements)) for statements, is_whole in programs]
        for place in sorted(range(len(originals)), key=ranks.__getitem__):
            case, (statements, is_whole) = originals[place].case, programs[place]
            program = (case.task.task_id, *statements)
            if len(case.trajectory.turns) > 1:
                made[place] = "several_turns"
            elif not statements:
                made[place] = "roundabout"
            elif program in seen:
                made[place] = "duplicate_or_prefix"
            else:
                seen.update(program[:length] for length in range(2, len(program) + 1))
                whole = case.trajectory
                made[place] = whole if is_whole else _cut(bench.chat, whole, len(statements))
        return [made[place] for place in sorted(made)]


def _kept(original: Original) -> tuple[tuple[str, ...], bool]:
    """The statements to train on, and whether they are all of a right program."""
    statements, count = statements_of(original.case), json.loads(original.detail or "")["kept"]
    return statements[:count], original.passes and count == len(statements)


def _cut(chat: Chat, trajectory: Trajectory, statements: int) -> Trajectory | str:
    """Ends the reply after so many statements, and without a stop token: it is not finished."""
    [turn] = trajectory.turns
    program, text = program_in(turn.reply), chat.decode(turn.token_ids)
    last = ast.parse(program).body[statements - 1]
    *before, line = program.encode().splitlines(keepends=True)[: last.end_lineno]
    kept = b"".join([*before, line[: last.end_col_offset]]).decode()
    if (start := text.rfind(program)) < 0:  # its block is indented, or the tokenizer changed it
        return "program_not_found"
    ids = turn.token_ids[: chat.length_to_write(turn.token_ids, text[:start] + kept)]
    text = chat.decode(ids)
    turn = replace(turn, text=text, token_ids=ids, logprobs=[], stop_reason="max_tokens")
    reply = Message(role="assistant", content=text)
    return replace(trajectory, messages=[*trajectory.messages[:-1], reply], turns=[turn])
