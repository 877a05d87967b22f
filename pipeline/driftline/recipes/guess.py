"""A game whose first move cannot be known: find one of nine numbers from "higher" and "lower".

With three guesses, a player that ignores the hints wins at most 3 games in 9, and the best wins 7.
"""

import random
from collections.abc import Iterator
from typing import Any

from driftline import Task

_PARTS = {"train": (0, 1, 2, 3, 4), "validation": (5,), "holdout": (6, 7, 8)}
Step = tuple[str, float, bool, bool, dict[str, Any]]


def tasks(part: str) -> Iterator[dict[str, Any]]:
    """Every game in some of the ranges 101-109, ..., 991-999. No two parts share a range."""
    for low in (10 * tens + 1 for tens in range(10, 100) if tens % 9 in _PARTS[part]):
        for secret in range(low, low + 9):
            prompt = f"Guess my number from {low} to {low + 8}."
            yield {"prompt": prompt, "answer": secret, "low": low, "blind": _blind(low, secret)}


def _blind(low: int, secret: int) -> list[dict[str, str]]:
    """Three different guesses at random: they show the form of a move, and nothing of strategy."""
    guesses = random.Random(f"blind {secret}").sample(range(low, low + 9), 3)
    played = guesses[: guesses.index(secret) + 1] if secret in guesses else guesses
    return [
        {"role": role, "content": text}
        for guess in played
        for role, text in (("assistant", str(guess)), ("user", _hint(guess, secret)))
    ]


def _hint(guess: int, secret: int) -> str:
    return "Higher." if secret > guess else "Lower."


class Game:
    """Gymnasium's interface. With `shuffled`, each hint is taken from another game of the range."""

    def __init__(self, task: Task, shuffled: bool = False) -> None:
        self._secret, self._low = int(task.answer), int(task.columns["low"])
        self._shuffled = shuffled

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self._chance = random.Random(seed)
        return "", {}

    def step(self, action: str) -> Step:
        if not action.isdecimal():
            return "Reply with a number.", 0.0, False, False, {}
        if (guess := int(action)) == self._secret:
            return "Right.", 1.0, True, False, {}
        others = [number for number in range(self._low, self._low + 9) if number != guess]
        told_of = self._chance.choice(others) if self._shuffled else self._secret
        return _hint(guess, told_of), 0.0, False, False, {}
