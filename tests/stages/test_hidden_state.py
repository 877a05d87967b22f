"""Tasks that share a prompt, and episodes that end on a tool call."""

from collections import Counter

import pytest

from driftline.executor.checks.data import count_seen
from driftline.scorers.cases import Case
from driftline.sources import tasks as reading
from driftline.stages import evaluate, score
from driftline.store.rows import read_tasks

PROMPT = "Guess my number from 1 to 100."
SHOP = """
from driftline import Environment, Response

class Shop(Environment):
    def respond(self, task, turns):
        if turns[-1].text == "pay":
            return Response(end_reason="checked_out", tool_status="ok")
        return Response([{"role": "user", "content": "Added."}], tool_status="ok")

def has_only_tea(messages):
    return [m["content"] for m in messages if m["role"] == "assistant"] == ["tea", "pay"]
"""


def splits(workspace, settings=None):
    return Counter(task.split for task in read_tasks(workspace.run("tasks", settings)))


@pytest.mark.parametrize("has_ids", [True, False])
def test_a_prompt_with_many_answers_is_many_tasks(workspace, has_ids):
    rows = [
        {"prompt": PROMPT, "answer": n} | ({"id": f"g{n}"} if has_ids else {}) for n in range(100)
    ]
    workspace.write_tasks([*rows, rows[0] | ({"id": "again"} if has_ids else {})])
    found = splits(workspace)
    assert found.total() == 100 and min(found.values()) > 10 and len(found) == 3
    made = workspace.run("tasks")
    assert count_seen(read_tasks(made, "holdout"), read_tasks(made, "train")) == 0
    assert count_seen(read_tasks(made, "holdout"), read_tasks(made)) == found["holdout"]
    assert all(set(task.columns) <= {"id", "prompt", "answer"} for task in read_tasks(made))


def test_leaks_are_seen_between_recipes_that_read_one_file_differently(workspace):
    rows = [{"prompt": f"Q{n}", "answer": n, "shown": "1", "index": n} for n in range(40)]
    workspace.write_tasks(rows)
    main = {"sample.environment": "maze"}
    warm = main | {"tasks.demonstration": "{shown}", "tasks.system": "Be brief."}
    held_out = read_tasks(workspace.run("tasks", main), "holdout")
    assert count_seen(held_out, read_tasks(workspace.run("tasks", warm), "train")) == 0
    for other in (warm, {}):
        assert count_seen(held_out, read_tasks(workspace.run("tasks", other))) == len(held_out) > 0
    workspace.write_tasks([*rows, *(row | {"index": -1} for row in rows)])
    assert "two splits with the same answer" in workspace.run("tasks", main).manifest.warnings[0]


def test_kto_finds_partners_among_tasks_that_share_their_prompt(workspace):
    workspace.write_tasks(
        [{"prompt": "What is 2 + 2?", "answer": n % 3 + 4, "id": n, "level": n} for n in range(30)]
    )
    settings = {"train.method": "mkto", "tasks.known_by": "whole_task"}
    workspace.run("pair", settings)
    labels = workspace.sql("FROM labels", settings)
    assert labels and all(not row["partner_id"].startswith(f"{row['task_id']}/") for row in labels)


def test_several_solutions_of_one_problem_still_share_a_split(workspace):
    long = "so, after much work that is shown at length, the answer is"
    workspace.write_tasks(
        [{"prompt": f"Q{n % 20}", "solution": f"{n} {long} 4"} for n in range(80)]
    )
    placed = {(task.prompt, task.split) for task in read_tasks(workspace.run("tasks"))}
    assert len(placed) == 20


def test_with_state_any_column_tells_tasks_apart(workspace):
    rows = [{"prompt": "Find the exit.", "level": n} for n in range(50)]
    workspace.write_tasks(rows)
    workspace.write_tasks([{"ID": "x", "Level": "3", "Prompt": "find the exit."}], "held.jsonl")
    settings = {"sample.environment": "maze"}
    assert splits(workspace, settings).total() == 50 and len(splits(workspace, settings)) == 3
    separate = settings | {"tasks.holdout": "held.jsonl", "tasks.validation": 0}
    assert splits(workspace, separate) == {"train": 49, "holdout": 1}


def test_tasks_that_an_earlier_version_threw_away_come_back_without_resampling(
    workspace, monkeypatch
):
    rows = [{"id": n, "question": "What is 1 + 1?", "answer": n} for n in range(12)]
    workspace.write_tasks(
        [*rows, *({"id": f"s{n}", "question": f"{n} + 1", "answer": 0} for n in range(9))]
    )
    with monkeypatch.context() as old:
        old.setattr(reading, "shared_prompts", lambda tasks: set())
        old.setattr("driftline.store.jobs.Store.rekey_if_wrong", lambda self, job, *_: job)
        before = workspace.run("sample").manifest.counts["trajectories"]
    workspace.take_calls()
    assert splits(workspace).total() == 21
    counts = workspace.run("sample").manifest.counts
    assert 4 * counts["tasks_reused"] == before < counts["trajectories"]


@pytest.fixture
def shop(workspace):
    (workspace.folder / "shop.py").write_text(SHOP)
    replies = [["tea", "cake"], ["pay", "pay", "tea"], ["tea"]]
    return {
        "sample.environment": "shop.py:Shop",
        "sample.sampler": {"kind": "support.scripted:Script", "replies": replies},
        "score.scorers": {"correct": {"kind": "shop.py:has_only_tea", "per": "trajectory"}},
        "train.method": "mdpo",
    }


def test_an_episode_may_end_on_a_call_and_a_limit_still_leaves_it_unfinished(workspace, shop):
    assert workspace.run("pair", shop).manifest.counts["pairs"] > 0
    scored = "SELECT end_reason, status, value FROM scores JOIN trajectories USING (trajectory_id)"
    assert {tuple(row.values()) for row in workspace.sql(scored, shop)} == {
        ("checked_out", "ok", 1),
        ("checked_out", "ok", 0),
        ("max_turns", "truncated", 0),
    }


def test_such_episodes_that_an_earlier_version_scored_0_are_scored_again(
    workspace, shop, monkeypatch
):
    with monkeypatch.context() as old:
        old.setattr(Case, "ends_on_a_call", False)
        for stage in (score, evaluate):
            old.setattr(stage, "correction", lambda *_: {})
        assert "trajectories_ok" not in workspace.run("score", shop).manifest.counts
    assert workspace.states(shop)["sample"] == "done"
    assert workspace.run("score", shop).manifest.counts["trajectories_ok"] > 0
