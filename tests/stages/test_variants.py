"""Cog-DRIFT's easier forms of unsolved tasks, and MORA's rewrites that involve more goals."""

import random
import re

import pytest

from driftline import BadInputError, Task
from driftline.methods.variants.cog_drift import CogDrift, cloze
from driftline.scorers.judges.asking import Reply
from driftline.scorers.math.verifier import MathVerifier
from support.judges import quoted
from support.scripted import cued
from support.whole_way import train_and_read

WHOLE = {"tasks.holdout": 0, "tasks.validation": 0, "train.max_steps": 1, "sample.max_tokens": 16}


def writer(server):
    return {name: value for name, value in server.judge("").items() if name != "kind"}


def outcome(workspace, settings):
    """The prompts of the variants that were sampled, and why the others were not."""
    query = (
        "FROM tasks WHERE task_id LIKE '%:r1-%' AND task_id IN (SELECT task_id FROM trajectories)"
    )
    kept = {row["task_id"]: row["prompt"] for row in workspace.sql(query, settings)}
    rows = workspace.sql("FROM dropped WHERE stage = 'tasks'", settings)
    return kept, {row["id"]: row["reason"] for row in rows}


def test_an_unsolved_task_keeps_its_hardest_form_that_is_solved(workspace, server):
    names = ("easy", "hard", "harder", "hopeless")
    workspace.write_tasks([{"id": n, "question": f"{n}?", "answer": "1234"} for n in names])
    lines = ["[wrong answer 77]", "1. 1,234", "2. 11", "- 11"]
    few = "\n".join([*lines, "12", "13"])
    server.script = lambda prompt: few + "\n21\n22\n23\n24\n25\n26" * ("hard?" in prompt)
    solves = ("easy?", "hard?\n\n", "harder?\n\nThe answer is one")
    settings = WHOLE | cued(*((cue, ["1234", "9"]) for cue in solves), ("", ["9"]))
    settings |= {"variants": {"kind": "cog_drift", "writer": writer(server), "attempts": 2}}
    _, _, card = train_and_read(workspace, settings)
    kept, dropped = outcome(workspace, settings)
    assert sorted(kept) == ["hard:r1-cloze", "harder:r1-4-choices"]
    assert re.search(r"has the form [1_][2_][3_][4_], where", kept["hard:r1-cloze"])
    assert sorted(kept["harder:r1-4-choices"].split("\n- ")[1:]) == ["11", "12", "1234", "13"]
    assert dropped == {
        **dict.fromkeys(("hard:r1-4-choices", "hard:r1-10-choices"), "easier_than_needed"),
        **dict.fromkeys(("harder:r1-10-choices", "hopeless:r1-10-choices"), "too_few_choices"),
        **dict.fromkeys(("hopeless:r1-4-choices", "hopeless:r1-cloze"), "never_solved"),
        "harder:r1-cloze": "never_solved",
    }
    assert len(server.take_calls()) == 3 and "2 variants" in card
    none_needed = workspace.run("curriculum", settings | cued(("", ["1234"])))
    assert "No variant is kept, for 0 task(s)" in none_needed.manifest.warnings[0]


@pytest.mark.parametrize(
    ("gold", "shown"), [(r"2\sqrt{13}", r"2\sqrt{13}"), ("Half of 36.\n#### 18", "18")]
)
def test_the_right_choice_is_the_final_answer_as_it_is_written(gold, shown):
    task, wrong = Task("t", "train", "Q", gold), Reply("1\n2\n3")
    four, *_ = CogDrift(writer="a/writer").variants(task, wrong, MathVerifier())
    assert set(four.prompt.split("\n- ")[1:]) == {shown, *"123"}


def test_a_cloze_hides_from_half_to_four_fifths_of_the_digits():
    hidden = {cloze("-12345.67890", random.Random(seed)).count("_") for seed in range(60)}
    assert hidden == {5, 6, 7, 8}
    assert cloze("42", random.Random(0)) in ("4_", "_2")
    assert cloze("x + 1", random.Random(0)) is None


def test_a_rewrite_is_kept_if_more_goals_vary_and_only_dominating_replies_win(workspace, server):
    names = ("flat", "narrow", "stubborn", "wide")
    workspace.write_tasks([{"id": n, "question": f"{n}?", "answer": "5"} for n in names])
    server.script = lambda prompt: f"Kindly, {quoted(prompt)}"
    both = ["5 please", "5", "6 please", "6"]
    cues = ("Kindly, narrow", both), ("wide", ["5", "6 please"]), ("flat", ["5"]), ("", ["5", "6"])
    goals = {"correct": "being right", "polite": "saying please"}
    scorers = {"correct": "math", "polite": {"kind": "regex", "pattern": "please"}}
    settings = WHOLE | cued(*cues) | {"score.scorers": scorers, "sample.environment": "single"}
    settings |= {"variants": {"kind": "mora", "writer": writer(server), "goals": goals}}
    settings |= {"train.method": "mdpo", "pair.per_task": 8}
    workspace.run("pair", settings)
    assert outcome(workspace, settings) == (
        {"narrow:r1-rewritten": "Kindly, narrow?"},
        {"stubborn:r1-rewritten": "no_more_goals"},
    )
    asked = [call["messages"][0]["content"] for call in server.take_calls()]
    assert ["at this: saying please." in prompt for prompt in asked] == [True, True]
    query = """SELECT DISTINCT a.text AS chosen, b.text AS rejected FROM pairs
    JOIN turns a ON chosen_id = a.trajectory_id JOIN turns b ON rejected_id = b.trajectory_id"""
    pairs = {(row["chosen"], row["rejected"]) for row in workspace.sql(query, settings)}
    assert pairs == {*(("5 please", worse) for worse in both[1:]), ("5", "6"), ("6 please", "6")}
    query = "SELECT DISTINCT reason FROM dropped WHERE id LIKE 'wide/%' ORDER BY 1"
    assert [row["reason"] for row in workspace.sql(query, settings)] == [
        "duplicate",
        "no_dominance",
    ]


@pytest.mark.parametrize(
    ("variants", "settings", "message"),
    [
        ({"kind": "mora", "goals": {"correct": "a"}}, {}, "at least 2 items"),
        ({"kind": "mora", "goals": {"correct": "a", "kind": "b"}}, {}, "no reward named 'kind'"),
        ({"kind": "cog_drift"}, {"train.method": "on_policy_sft"}, "the sample stage's rollouts"),
        ({"kind": "cog_drift"}, {"filter.near_duplicates": 0.9}, "for their originals"),
        ({"kind": "cog_drift"}, {"sample.environment": "maze"}, "have hidden state"),
        ({"kind": "cog_drift"}, {"score.scorers.calls": "tool_match"}, "Name a verifier"),
    ],
)
def test_variants_that_cannot_work_are_refused(workspace, variants, settings, message):
    with pytest.raises(BadInputError, match=message):
        workspace.project({"variants": variants | {"writer": "a/writer"}} | settings)
