"""The tasks and scorers of the recipes in this folder."""

import random
import re
from collections.abc import Iterator
from typing import Any


def stock(count: int) -> Iterator[dict[str, Any]]:
    """Word problems of two steps, each with a gold call, a gold program and a rambling solution."""
    chance = random.Random(0)
    for _ in range(count):
        boxes, each, lost = chance.randint(3, 19), chance.randint(11, 49), chance.randint(2, 30)
        total = boxes * each
        left = total - lost
        yield {
            "question": f"A shop has {boxes} boxes of {each} pens, and {lost} pens break. "
            "How many whole pens are left?",
            "answer": left,
            "calls": [
                {"name": "calculate", "arguments": {"expression": f"{boxes} * {each} - {lost}"}}
            ],
            "program": f"boxes = {boxes}\neach = {each}\nlost = {lost}\n"
            "total = boxes * each\nanswer = total - lost",
            "ramble": f"{boxes} times {each} gives {total}. Wait, {lost} break, and that leaves "
            f"{left}. Let me check: {lost} less than {total} is {left}. The answer is {left}.",
        }


def closeness(reply: str, answer: str) -> float:
    """1 for the right number, and less the further off the reply's last number is."""
    numbers = re.findall(r"-?\d{1,9}", reply)
    return 1 / (1 + abs(int(numbers[-1]) - int(answer))) if numbers else 0.0


def brevity(reply: str) -> float:
    return 1 / (1 + len(reply) // 20)
