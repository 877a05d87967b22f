"""Generates tasks without any data: small sums, and word problems for learning to use a tool."""

import operator
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, TypeVar

from driftline.core.errors import BadInputError

T = TypeVar("T")
Operation = Literal["+", "-", "*"]
_APPLY = {"+": operator.add, "-": operator.sub, "*": operator.mul}

_PLACES = ("depot", "market", "harbour", "farm", "factory", "shop", "school", "museum")
_THINGS = ("bolts", "tickets", "apples", "bricks", "candles", "stamps", "bottles", "pencils")
_SMALLEST, _LARGEST = 10_000, 999_999  # too large to work out unaided

# In each, a < b < c. Most mention a number that the question does not need.
_STORIES: dict[str, Callable[[int, int, int], int]] = {
    "A {place} had {c} {x} and gave away {a}. How many {x} are left?": lambda a, b, c: c - a,
    "A {place} had {a} {x}. After a delivery it has {c}. How many {x} were delivered?": (
        lambda a, b, c: c - a
    ),
    "A {place} sold {b} {x} and still has {a}. How many {x} did it have at first?": (
        lambda a, b, c: a + b
    ),
    "A {place} got {a} more {x} and now has {b}. How many {x} did it have before?": (
        lambda a, b, c: b - a
    ),
    "A {place} needs {c} {x} and {b} {y}. It has {a} {x}. How many more {x} does it need?": (
        lambda a, b, c: c - a
    ),
    "A {place} keeps {a} {x}, {c} {y} and {b} {z}. How many more {y} than {x} does it keep?": (
        lambda a, b, c: c - a
    ),
    "A {place} keeps {c} {x}, {a} {y} and {b} {z}. How many fewer {z} than {x} does it keep?": (
        lambda a, b, c: c - b
    ),
    "A {place} counted {b} {x}, {c} {y} and {a} {z}. How many {x} and {z} were there in all?": (
        lambda a, b, c: a + b
    ),
    "A {place} ordered {a} {x} in May, {c} in June and {b} in July. How many {x} did it order in "
    "these three months?": lambda a, b, c: a + b + c,
    "A {place} ordered {b} {x} in May, {a} in June and {c} in July. How many more did it order in "
    "July than in May?": lambda a, b, c: c - b,
    "A {place} had {c} {x}. It lost {a} and then bought {b}. How many {x} does it have now?": (
        lambda a, b, c: c - a + b
    ),
    "A {place} had {c} {x} and {b} {y}. It sold some {x}, and {a} are left. How many {x} did it "
    "sell?": lambda a, b, c: c - a,
    "A {place} has {b} {x}, which is {a} more than its {y}. How many {y} does it have?": (
        lambda a, b, c: b - a
    ),
    "A {place} has {a} fewer {x} than {y}. It has {c} {x} and {b} {z}. How many {y} does it "
    "have?": lambda a, b, c: c + a,
    "A {place} has {a} more {x} than {y}, and {b} more {y} than {z}. It has {c} {z}. How many {y} "
    "does it have?": lambda a, b, c: c + b,
    "A {place} fills {a} crates with {b} {x} each. How many {x} is that?": lambda a, b, c: a * b,
    "Each crate at a {place} holds {c} {x} and {a} {y}. There are {b} crates. How many {y} are "
    "there?": lambda a, b, c: a * b,
    "A {place} makes {b} {x} a day and {c} {y} a week. How many {x} does it make in {a} days?": (
        lambda a, b, c: a * b
    ),
    "A {place} paid ${b} for {x} and ${a} for {y}, and has ${c} left. How much did it spend?": (
        lambda a, b, c: a + b
    ),
    "A {place} paid ${a} for {x} and ${c} for {y}, and has ${b} left. How much did it start "
    "with?": lambda a, b, c: a + b + c,
}


def seed_label(seed: object) -> str:
    """The prompt of a task that is nothing but a seed. It is for reports: no policy reads it."""
    return f"Seed {seed}"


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


def word_problems(count: int, seed: int) -> Iterator[dict[str, str]]:
    """Distinct questions with their answers. A larger `count` only appends."""
    draw = random.Random(seed).random  # the one method whose stream Python keeps stable

    def pick(options: Sequence[T]) -> T:
        return options[int(draw() * len(options))]

    asked: set[str] = set()
    while len(asked) < count:
        story, place = pick(list(_STORIES)), pick(_PLACES)
        x, y, z, *_ = sorted(_THINGS, key=lambda _: draw())
        a, b, c = sorted(pick(range(_SMALLEST, _LARGEST + 1)) for _ in range(3))
        question = story.format(place=place, x=x, y=y, z=z, a=a, b=b, c=c)
        if question not in asked and a < b < c:
            asked.add(question)
            yield {"question": question, "answer": str(_STORIES[story](a, b, c))}
