"""A pilot that shares out the rollouts, and tasks that are made from recovered failures."""

import pytest

from driftline import BadInputError, Task, Turn
from driftline.derive.curriculum import CurriculumSpec, allocate_rollouts, revisions
from driftline.scorers.base import verify_yes_or_no
from support.whole_way import train_and_read

DERIVING = {"rounds": {"count": 3, "tasks": "same"}, "curriculum": {"revise": True, "verify": True}}


def test_rollouts_go_to_tasks_of_middling_success():
    successes = {
        "never": 0,
        "rare": 0.1,
        "a": 0.25,
        "b": 0.5,
        "c": 0.8,
        "always": 1,
        "unknown": None,
    }
    # 24 rollouts by 0.1875, 0.25 and 0.16 are 7.53, 10.04 and 6.43.
    assert [*allocate_rollouts(successes, 4, CurriculumSpec()).values()] == [0, 0, 8, 10, 6, 0, 4]
    alone = dict.fromkeys("abcdefg", 0) | {"h": 0.5}
    assert allocate_rollouts(alone, 4, CurriculumSpec())["h"] == 16


def test_the_sample_follows_the_pilot_and_holds_none_of_it(workspace):
    settings = {"curriculum.pilot": 4, "sample.sampler.skill": 0.3}
    _, page, card = train_and_read(workspace, settings)
    rows = workspace.sql(
        """SELECT split, success, rollouts, count(trajectory_id) AS n FROM tasks
        LEFT JOIN pilot USING (task_id) LEFT JOIN trajectories USING (task_id)
        GROUP BY task_id, split, success, rollouts""",
        settings,
    )
    training = [row for row in rows if row["split"] == "train"]
    assert all(row["n"] == row["rollouts"] for row in training)
    assert {bool(row["n"]) for row in training} == {True, False}
    assert all(bool(row["n"]) == (0 < row["success"] < 1) for row in training)
    assert sum(row["n"] for row in training) == 4 * len(training)
    assert {(r["split"], r["n"]) for r in rows if r not in training} == {
        ("validation", 4),
        ("holdout", 0),
    }
    seeds = [call["seed"] for call in workspace.take_calls()]
    assert len(seeds) == len(set(seeds)) > len(workspace.sql("FROM turns", settings))
    assert "The pilot" in page and "not selected" in card


def test_a_pilot_that_selects_nothing_says_so(workspace):
    with pytest.raises(BadInputError, match=r"no task of middling success.*always"):
        workspace.run("sample", {"curriculum.pilot": 2, "sample.sampler.skill": 1})


def test_only_a_recovered_failure_gives_tasks():
    task, spec = Task("t", "validation", "Q", "5"), CurriculumSpec(revise=True, verify=True)

    def made(*replies):
        turns = [
            Turn(1, r, [], [], "max_tokens" if r == "cut" else "stop", 0, [], 0) for r in replies
        ]
        return list(revisions(task, [(turn, turn.text == "5") for turn in turns], 2, spec))

    assert made("5") == made("4", "6") == []
    tasks = made("<think>hm</think>4", "cut", "5")
    assert [(t.derived_as, t.answer) for t in tasks] == [
        ("revise", "5"),
        ("verify", "no"),
        ("verify", "yes"),
    ]
    assert (
        tasks[0].prompt
        == "Q\n\nHere is an attempt:\n4\n\nIt is not correct. Give the right answer."
    )
    assert {one.split for one in tasks} == {"validation"}


@pytest.mark.parametrize(
    ("reply", "value", "status"),
    [
        ("No, it is 4.", 1, "ok"),
        ("There is no doubt. The answer is yes.", 0, "ok"),
        ("Yes or no", 0, "no_answer"),
        ("I have no idea why", 0, "no_answer"),
    ],
)
def test_a_verify_task_reads_yes_or_no(reply, value, status):
    verdict = verify_yes_or_no(Task("t", "train", "Q", "no"), reply)
    assert (verdict.value, verdict.status) == (value, status)


def test_derived_tasks_are_played_once_in_their_sources_split(workspace):
    workspace.write_tasks([{"question": f"Five, {n}?", "answer": "5"} for n in range(12)])
    sampler = {"kind": "support.scripted:Script", "replies": [["5", "6", "yes", "no"]]}
    settings = DERIVING | {"sample.sampler": sampler, "train.max_steps": 1}
    _, _, card = train_and_read(workspace, settings)
    rows = workspace.sql(
        """SELECT own.split, source.split AS source_split, own.answer, text, value, n_turns
        FROM tasks own JOIN tasks source ON source.task_id = split_part(own.task_id, ':', 1)
        AND source.task_id != own.task_id JOIN trajectories t ON t.task_id = own.task_id
        JOIN turns USING (trajectory_id) JOIN scores USING (trajectory_id, turn)""",
        settings,
    )
    assert {row["answer"] for row in rows} == {"5", "yes", "no"}
    assert all(row["split"] == row["source_split"] and row["n_turns"] == 1 for row in rows)
    assert all(row["value"] == (row["text"] == row["answer"]) for row in rows)
    labels = [(row["split"], row["answer"]) for row in rows]
    for split in ("train", "validation"):
        assert labels.count((split, "yes")) == labels.count((split, "no")) > 0
    assert "to revise" in card and "unbalanced" in card
    plain = {name: value for name, value in settings.items() if name != "curriculum"}
    assert workspace.project(plain).status("sample")[-1].state == "done"  # round 1 is the same


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (DERIVING | {"rounds": 1}, "Set `rounds` to 2 or more"),
        (DERIVING | {"sample.environment": "single", "score.scorers.s": "math"}, "on each turn"),
        ({"curriculum.pilot": 4, "train.method": "on_policy_sft"}, "other than on_policy_sft"),
        ({"curriculum": {"pilot": 2, "min_success": 0.6}}, "no share of 2 rollouts"),
    ],
)
def test_a_curriculum_that_cannot_work_is_refused(workspace, settings, message):
    with pytest.raises(BadInputError, match=message):
        workspace.project(settings)
