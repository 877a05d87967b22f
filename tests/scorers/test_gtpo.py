"""GTPO's rewards: a penalty for a missing or unreadable call, and a share for similar code."""

from dataclasses import replace

import numpy as np
import pytest

from driftline import BadInputError, Task, Turn
from driftline.core.records import Trajectory
from driftline.scorers.cases import Case
from driftline.scorers.gtpo import Gtpo
from support.scripted import cued

EMBEDDINGS = {"a\n": [1, 0], "b\n": [0, 1], "c\n": [0.6, 0.8]}


def block(code):
    return f"```python\n{code}\n```"


def case(*replies, stop_reason="stop"):
    turns = [
        replace(Turn.unsampled(text, n), tool_status="ok") for n, text in enumerate(replies, 1)
    ]
    turns[-1] = replace(turns[-1], tool_status=None, stop_reason=stop_reason)
    return Case(Task("t", "train", "Five?", "5"), Trajectory("", "t", [], turns, "answered"))


def rewards(*group):
    found = Gtpo().verdicts_in(group, lambda code: np.array(EMBEDDINGS[code]))
    return [[round(verdict.value, 6) for verdict in own.values()] for own in found]


def test_each_turns_reward_and_their_sum():
    wrong = case(block("c"), "6")
    assert rewards(
        case(block("a"), "5"),
        case("<tool_call>{oops", block("b"), "5"),
        case("5"),
        wrong,
        case("```python\nunclosed", "6"),
        case(block("c"), "6", stop_reason="max_tokens"),
    ) == [
        [0, 1, 1],
        [-0.1, 0, 1, 0.9],
        [0.9, 0.9],
        [0, 0.35, 0.35],  # half the mean of 0.6 and 0.8
        [-0.1, 0, -0.1],
        [0, 0, 0],
    ]
    assert rewards(wrong, case(block("a"), "7")) == [[0, 0, 0]] * 2


def test_the_same_code_with_a_wrong_answer_earns_alpha_through_an_encoder(workspace, model_folder):
    workspace.write_tasks([{"question": "Five?", "answer": "5"}])
    environment = {"kind": "python", "instructions": "", "sandbox": {"isolation": "process"}}
    scorers = {"correct": "math", "gtpo": {"kind": "gtpo", "model": str(model_folder)}}
    settings = cued(("```", ["5", "6", "6"]), ("", [block("2+3"), block("2+3"), block("9 * 9")]))
    settings |= {"tasks.holdout": 0, "tasks.validation": 0, "score.scorers": scorers}
    settings |= {"credit": "gtpo", "train.method": "awr", "sample.per_task": 3}
    with pytest.raises(BadInputError, match="it scores tool calls"):
        workspace.project(settings)
    settings |= {"sample.environment": environment, "sample.max_tokens": 32}
    workspace.run("credit", settings)
    rows = workspace.sql("FROM scores WHERE scorer = 'gtpo' AND turn = 2", settings)
    right, same, other = (row["value"] for row in rows)
    assert (right, same) == pytest.approx((1, 0.5)) and other < 0.499
    rows = workspace.sql("FROM advantages WHERE turn = 1 ORDER BY advantage DESC", settings)
    assert [row["trajectory_id"][-1] for row in rows] == list("012")
