"""The prefix tree against `train.forward: padded`, for three kinds of model.

The work is one step on dialogues like the calculator recipe's. Ids are random, in parts of that
recipe's mean lengths. All rows share the system prompt, and a task's rows also share its question
and the opening of the call.
"""

import random
from functools import partial

from benchmarks import trainers
from benchmarks.harness import Figures, compared, in_turn
from benchmarks.subjects import GRANITE, HYBRID, WINDOWED, Subject
from driftline.training.examples import Example, TokenRow

_TASKS, _ROLLOUTS = 5, 3
_SYSTEM, _QUESTION, _CALL_OPENING, _CALL, _RESULT, _ANSWER = 190, 50, 15, 17, 18, 18


def granite() -> Figures:
    return _against_padded(GRANITE)


def windowed() -> Figures:
    return _against_padded(WINDOWED)


def hybrid() -> Figures:
    return _against_padded(HYBRID)


def _against_padded(subject: Subject) -> Figures:
    work = trainers.Workload(subject, _tasks(), _TASKS)
    tree = partial(trainers.ours, work)
    sides = in_turn(baseline=partial(tree, padded=True), ours=tree)
    return compared(sides) | {"model": subject.name}


def _tasks() -> list[list[Example]]:
    ids = partial(random.Random(0).choices, range(100, 9000))
    system, opening = ids(k=_SYSTEM), ids(k=_CALL_OPENING)
    turn = [0] * (_SYSTEM + _QUESTION) + [1] * (_CALL_OPENING + _CALL) + [0] * _RESULT
    turn += [2] * _ANSWER

    def rollout(shared: list[int]) -> Example:
        row = TokenRow(ids=[shared + ids(k=len(turn) - len(shared))], turn=[turn], reference=[])
        return Example(rows=[row], share=1, weight=1)

    starts = [system + ids(k=_QUESTION) + opening for _ in range(_TASKS)]
    return [[rollout(start) for _ in range(_ROLLOUTS)] for start in starts]
