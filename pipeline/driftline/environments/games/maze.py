"""The `maze` environment, after LMRL-Gym: walk a grid to its far corner in few moves."""

import random
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from driftline.core.records import Task, Turn, without_reasoning
from driftline.environments import Response
from driftline.environments.games import Game
from driftline.environments.instances import Instance, observed

Cell = tuple[int, int]
_MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
_MOVE = re.compile(rf"\b({'|'.join(_MOVES)})\b")
_FORMAT = "Reply with one move: up, down, left or right."


class Maze(Game):
    reward_scoring: ClassVar[Mapping[str, Any]] = {"pass_at": 1e-6}

    size: int = Field(default=4, ge=2, le=100)
    shows_position: bool = True
    max_turns: int = Field(default=24, ge=1)

    def open(self, task: Task, seed: int) -> Instance:
        return _Walk(self.size, self.shows_position, seed)


class _Walk(Instance):
    can_be_copied = True

    def __init__(self, size: int, shows_position: bool, seed: int) -> None:
        self._shows_position, self._moves = shows_position, 0
        self._cell, self._goal = (1, 1), (size, size)
        self._doors, self._fewest = _carve(size, random.Random(seed))
        self.observation = (
            f"You are in a maze of {size} rows and {size} columns. Get from the top left corner to "
            f"the bottom right one in as few moves as you can. {_FORMAT}\n{self._look()}"
        )

    def step(self, turn: Turn) -> Response:
        self._moves += 1
        named = _MOVE.findall(without_reasoning(turn.reply).casefold())
        if turn.cut_off or not named:
            return observed(f"That is no move. {_FORMAT}\n{self._look()}", 0.0)
        if (target := _beside(self._cell, named[-1])) not in self._doors[self._cell]:
            return observed(f"A wall is in the way.\n{self._look()}", 0.0)
        self._cell = target
        if target == self._goal:
            return Response(end_reason="solved", reward=self._fewest / self._moves)
        return observed(self._look(), 0.0)

    def _look(self) -> str:
        (row, column), doors = self._cell, self._doors[self._cell]
        self.state_key = f"{row},{column}"
        walls = ", ".join(move for move in _MOVES if _beside(self._cell, move) not in doors)
        position = f"You are at row {row}, column {column}. " if self._shows_position else ""
        return f"{position}Walls: {walls or 'none'}."


def _beside(cell: Cell, move: str) -> Cell:
    return cell[0] + _MOVES[move][0], cell[1] + _MOVES[move][1]


def _carve(size: int, chance: random.Random) -> tuple[dict[Cell, set[Cell]], int]:
    """A random spanning tree, as each cell's open neighbours, and the length of the way out."""
    doors: dict[Cell, set[Cell]] = {(1, 1): set()}
    path, fewest = [(1, 1)], 0
    while path:
        fewest = len(path) - 1 if path[-1] == (size, size) else fewest
        around = (_beside(path[-1], move) for move in _MOVES)
        new = [cell for cell in around if cell not in doors and 1 <= min(cell) <= max(cell) <= size]
        if new:
            cell = chance.choice(new)
            doors[path[-1]].add(cell)
            doors[cell] = {path[-1]}
            path.append(cell)
        else:
            path.pop()
    return doors, fewest
