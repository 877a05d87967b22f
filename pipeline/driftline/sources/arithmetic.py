"""Small arithmetic tasks, for trying the pipeline without any data."""

import operator
import random
from collections.abc import Iterator, Sequence
from typing import Literal

from driftline.core.errors import BadInputError

Operation = Literal["+", "-", "*"]
_APPLY = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def arithmetic_tasks(
    count: int, largest: int, operations: Sequence[Operation], seed: int
) -> Iterator[dict[str, str]]:
    """Distinct questions with operands from 1 to `largest`. A larger `count` only appends."""
    signs = sorted(set(operations))
    possible = sum(largest * (largest + 1) // 2 if sign == "-" else largest**2 for sign in signs)
    if count > possible:
        raise BadInputError(
            f"The arithmetic generator has only {possible} questions with operands up to "
            f"{largest}, and count is {count}. Lower count or raise largest."
        )
    draw = random.Random(seed).random  # the one method whose stream Python keeps stable
    asked: set[str] = set()
    while len(asked) < count:
        left, right = (1 + int(draw() * largest) for _ in range(2))
        sign = signs[int(draw() * len(signs))]
        question = f"What is {left} {sign} {right}?"
        if question not in asked and (sign != "-" or left >= right):
            asked.add(question)
            yield {"question": question, "answer": str(_APPLY[sign](left, right))}
