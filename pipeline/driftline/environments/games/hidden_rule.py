"""The `hidden_rule` environment, after WILT: test triples of numbers, and then state their rule."""

import re
from functools import cache
from itertools import product

import numpy as np
from pydantic import Field

from driftline.core.records import Task, Turn, without_reasoning
from driftline.environments import Response
from driftline.environments.games import Game, secret_of
from driftline.environments.games.expressions import Values, holds
from driftline.environments.instances import Instance, observed

RULES = (
    *("x < y < z", "x > y > z", "x <= y <= z", "x == y == z", "x != y and y != z and x != z"),
    *("x < y", "y > z", "x == z", "x < z", "y > x and y > z", "y < x and y < z", "z > max(x, y)"),
    *("x + y == z", "x * y == z", "x + z == 2 * y", "x + y > z", "x - y > z", "x * y < z"),
    *("x + y + z > 0", "x + y + z < 10", "x + y + z == 0", "x * y * z > 0", "x * y * z == 0"),
    *("min(x, y, z) > 0", "max(x, y, z) < 0", "min(x, y, z) < 0", "max(x, y, z) > 10"),
    *("x > 0", "z < 5", "y == 0", "x > 0 and z < 0", "x > 5 or y > 5", "x == y or y == z"),
    *("x % 2 == 0", "y % 3 == 0", "(x + y + z) % 2 == 0", "x % 2 == y % 2 == z % 2 == 0"),
    *("abs(x) < abs(y)", "abs(x - z) <= 2", "max(x, y, z) - min(x, y, z) < 5"),
)
_NUMBER = r"[-+]?\d{1,12}(?:\.\d+)?"
_ACTION = re.compile(
    rf"\btest\W*?({_NUMBER})[\s,]+({_NUMBER})[\s,]+({_NUMBER})|\brule\**:\**([^\n]+)", re.IGNORECASE
)
_FORMAT = "Write `test: 1, 2, 3` to try a triple, or `rule: EXPRESSION` to state the rule."
_INSTRUCTIONS = (
    "I have a rule that is true or false of any three numbers x, y and z. You may test up to {} "
    "triples, one in each reply. Then state the rule, once, as a Python expression of arithmetic, "
    "comparisons, and, or, not, abs, min, max, floor and ceil."
)


class HiddenRule(Game):
    max_turns: int = Field(default=31, ge=2)

    def open(self, task: Task, seed: int) -> Instance:
        return _Inquiry(secret_of(task, seed, RULES), self.max_turns - 1)

    def gold_problem(self, task: Task) -> str | None:
        try:
            holds(task.answer or "x", np.zeros((1, 3)))
        except ValueError as error:
            return f"it is not a rule about x, y and z: {error}"
        return None


class _Inquiry(Instance):
    can_be_copied = True

    def __init__(self, rule: str, tests: int) -> None:
        self._rule, self._left = rule, tests
        self.observation = f"{_INSTRUCTIONS.format(tests)} {_FORMAT}"

    def step(self, turn: Turn) -> Response:
        self._left -= 1
        actions = [] if turn.cut_off else _ACTION.findall(without_reasoning(turn.reply))
        last_call = " No test is left, so state the rule." if self._left == 0 else ""
        if not actions:
            return observed(f"That is neither a test nor a rule. {_FORMAT}{last_call}", 0.0)
        *triple, stated = actions[-1]
        if stated:
            is_right = _agrees(stated.strip(" `.*").rpartition(":")[2], self._rule)
            return Response(end_reason="solved" if is_right else "answered", reward=float(is_right))
        [is_true] = holds(self._rule, np.array([triple], np.float64))
        return observed(f"{', '.join(triple)}: {is_true}.{last_call}", 0.0)


def _agrees(stated: str, rule: str) -> bool:
    try:
        return bool(np.array_equal(holds(stated, _probes()), holds(rule, _probes())))
    except ValueError:
        return False


@cache
def _probes() -> Values:
    """WILT's: all integer triples up to 20 in size, random wide and narrow ones, and decimals."""
    chance = np.random.RandomState(0)  # the generator whose stream NumPy keeps stable
    grid = list(product(range(-20, 21), repeat=3))
    # In 64ths, whose sums are exact, so that rounding cannot tell two forms of one rule apart.
    drawn = [np.round(64 * chance.uniform(-size, size, (5000, 3))) / 64 for size in (200, 3)]
    decimals = list(product((-1.5, -0.25, 0.5, 1.0, 2.5), repeat=3))
    return np.concatenate([grid, *drawn, decimals], dtype=np.float64)
