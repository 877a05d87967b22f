"""Scored trajectories by the million, as a store, as JSONL and as logs.

Each task has 8 rollouts of up to 3 turns, on a prompt of 60 tokens and with replies of 40 to 160.
Ids and words are random. A few shards are drawn, and repeated under other task ids.
"""

import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from driftline.core.records import Message, Task, Trajectory, Turn
from driftline.executor.plan import Project
from driftline.recipe.loading import RecipeText
from driftline.store.artifacts import Draft, Rows
from driftline.store.rows import task_tables, trajectory_tables
from driftline.store.schemas import SCHEMAS

PER_TASK, TASKS_PER_SHARD = 8, 25
PER_SHARD = PER_TASK * TASKS_PER_SHARD
_DRAWN = 16
_GOLD = "42"
_ID_COLUMNS = ("task_id", "trajectory_id")


@dataclass(frozen=True)
class _Shard:
    """Its ids lack the prefix that each copy gives them."""

    tasks: list[Task]
    trajectories: list[Trajectory]
    scores: dict[str, Rows]


def project(folder: Path, trajectories: int) -> Project:
    """A recipe that stands for so many. Only `fill` can make its tasks, sample and scores."""
    source = {"generator": "arithmetic", "count": trajectories // PER_TASK}
    settings = {"name": "synthetic", "tasks": {"source": source}}
    return Project(RecipeText(folder / "synthetic.yaml", settings), folder / "store")


def fill(folder: Path, trajectories: int, per_shard: int = PER_SHARD) -> None:
    own, count = project(folder, trajectories), trajectories // per_shard

    def tasks(draft: Draft) -> None:
        rows = [
            replace(task, task_id=prefix + task.task_id)
            for prefix, number in _copies(count)
            for task in _shard(number, per_shard).tasks
        ]
        draft.write_shard(0, task_tables(rows))
        draft.counts |= {"train": len(rows), "validation": 0, "holdout": 0}

    def write(names: tuple[str, ...], draft: Draft) -> None:
        for index, (prefix, number) in enumerate(_copies(count)):
            tables = _tables(number, per_shard)
            draft.write_shard(index, {name: _with_prefix(tables[name], prefix) for name in names})
        draft.details["failure_rate"] = 0

    builders: dict[str, Callable[[Draft], None]] = {
        "tasks": tasks,
        "sample": partial(write, ("turns", "trajectories")),
        "score": partial(write, ("scores",)),
    }
    for stage, build in builders.items():
        job = own.steps(stage)[-1].job
        assert job
        own.store.build(replace(job, build=build))


def write_jsonl(file: Path, trajectories: int) -> None:
    """The store's rows: a line for each trajectory, with its turns and its scores."""

    def row(shard: _Shard, one: Trajectory) -> dict[str, Any]:
        parts = {"turns": list(map(vars, one.turns)), "scores": shard.scores[one.trajectory_id]}
        return {"messages": one.messages, "end_reason": one.end_reason} | parts

    _write_lines(file, trajectories, "trajectory_id", row)


def write_logs(file: Path, trajectories: int) -> None:
    def row(shard: _Shard, one: Trajectory) -> dict[str, Any]:
        reward = shard.scores[one.trajectory_id][-1]["value"]
        return {"messages": one.messages, "answer": _GOLD, "reward": reward}

    _write_lines(file, trajectories, "id", row)


def _write_lines(
    file: Path, trajectories: int, id_column: str, row: Callable[[_Shard, Trajectory], Any]
) -> None:
    @cache
    def lines(number: int) -> str:
        shard = _shard(number, PER_SHARD)
        ids = (
            {id_column: f"@{t.trajectory_id}", "task_id": f"@{t.task_id}"}
            for t in shard.trajectories
        )
        rows = (own | row(shard, one) for own, one in zip(ids, shard.trajectories, strict=True))
        return "".join(f"{json.dumps(one)}\n" for one in rows)

    with file.open("w") as stream:
        for prefix, number in _copies(trajectories // PER_SHARD):
            stream.write(lines(number).replace("@", prefix))


def _copies(count: int) -> Iterator[tuple[str, int]]:
    """Prefixes are in no order, as hashed ids are."""
    draw = random.Random(0)
    return ((f"{draw.getrandbits(56):014x}", index % _DRAWN) for index in range(count))


def _with_prefix(table: pa.Table, prefix: str) -> pa.Table:
    for name in set(_ID_COLUMNS) & set(table.column_names):
        column = pc.binary_join_element_wise(prefix, table[name], "")
        table = table.set_column(table.column_names.index(name), name, column)
    return table


@cache
def _tables(number: int, size: int) -> dict[str, pa.Table]:
    shard = _shard(number, size)
    tables = trajectory_tables([(one.task_id, [one]) for one in shard.trajectories], 1)
    tables["scores"] = [
        row | {"trajectory_id": name} for name, rows in shard.scores.items() for row in rows
    ]
    return {name: pa.Table.from_pylist(rows, SCHEMAS[name]) for name, rows in tables.items()}


@cache
def _shard(number: int, size: int) -> _Shard:
    draw, shard = random.Random(number), _Shard([], [], {})
    for place in range(size // PER_TASK):
        prompt, skill = _tokens(draw, 60), draw.random()
        shard.tasks.append(task := Task(f"{place:02x}", "train", _text(prompt), _GOLD))
        for sample in range(PER_TASK):
            trajectory, scores = _play(draw, task, sample, prompt, skill)
            shard.trajectories.append(trajectory)
            shard.scores[trajectory.trajectory_id] = scores
    return shard


def _play(
    draw: random.Random, task: Task, sample: int, prompt: list[int], skill: float
) -> tuple[Trajectory, Rows]:
    messages: list[Message] = []
    turns: list[Turn] = []
    scores: Rows = []
    kept, added, answer = 0, prompt, None
    while answer != _GOLD and len(turns) < 3:
        answer = _GOLD if draw.random() < 0.7 * skill else str(draw.randrange(4))
        ids, number = _tokens(draw, draw.randint(40, 160)), len(turns) + 1
        text = f"{_text(ids)}. The answer is {answer}."
        logprobs = [round(-draw.expovariate(2), 6) for _ in ids]
        turns.append(Turn(number, text, ids, logprobs, "stop", kept, added, draw.getrandbits(63)))
        messages += [
            {"role": "user", "content": _text(added)},
            {"role": "assistant", "content": text},
        ]
        verdict = {"value": float(answer == _GOLD), "status": "ok", "answer": answer}
        scores.append({"turn": number, "scorer": "correct"} | verdict)
        kept, added = kept + len(added) + len(ids), list(range(100, 112))
    ending, name = "solved" if answer == _GOLD else "max_turns", f"{task.task_id}/{sample}"
    whole = scores[-1] | {"turn": None}
    return Trajectory(name, task.task_id, messages, turns, ending), [*scores, whole]


def _tokens(draw: random.Random, count: int) -> list[int]:
    """Low ids are the most frequent, as in a real vocabulary."""
    return [int(49_000 ** draw.random()) for _ in range(count)]


def _text(ids: list[int]) -> str:
    return " ".join(map(_word, ids))


@cache
def _word(token: int) -> str:
    draw = random.Random(token)
    return "".join(draw.choices(ascii_lowercase, k=draw.randint(1, 6)))
