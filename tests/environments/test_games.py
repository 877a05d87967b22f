"""The built-in games, the wrappers, and the user with requirements."""

import re

import numpy as np
import polars as pl
import pytest

from driftline import BadInputError, Task
from driftline.environments.games import secret_of
from driftline.environments.games.expressions import holds
from driftline.environments.games.hidden_rule import RULES, _probes
from driftline.environments.games.wordle import Wordle, marks
from support.judges import fenced
from support.playing import Player, contexts, heard, played, rewards, seeded
from support.scripted import script
from support.whole_way import train_and_read, trained_rows

MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}


def exploring(context, turn):
    """A depth-first search, from the positions and walls that it has been told."""
    seen = re.findall(r"row (\d+), column (\d+)\. Walls: ([^.]*)", context)
    cells = [(int(row), int(column)) for row, column, _ in seen]
    around = {m: (cells[-1][0] + dr, cells[-1][1] + dc) for m, (dr, dc) in MOVES.items()}
    ways = {move: cell for move, cell in around.items() if move not in seen[-1][2]}
    return min(ways, key=lambda m: cells.index(ways[m]) if ways[m] in cells else -1)


def test_every_maze_has_a_way_out_and_detours_cost():
    group = played({"kind": "maze", "max_turns": 40}, exploring, seeded(*range(12)))
    for one in group:
        path = []  # without its detours, which in a tree leaves the shortest way
        for cell in (step.state_key for step in one.steps):
            path = [*(path[: path.index(cell)] if cell in path else path), cell]
        assert (one.end_reason, sum(rewards(one))) == ("solved", len(path) / len(one.turns))
    assert min(rewards(one)[-1] for one in group) < 1 == max(rewards(one)[-1] for one in group)
    blind = {"kind": "maze", "shows_position": False, "max_turns": 3}
    [one] = played(blind, ["up", "dance"], seeded(0))
    assert "row 1" not in str(one.messages) and {step.state_key for step in one.steps} == {"1,1"}
    assert [text[:8] for text in heard(one)[1:]] == ["A wall i", "That is "]


def test_a_slow_way_out_of_a_maze_is_a_success(workspace, roomy_model):
    settings = script(list(MOVES)) | {"policy.model": str(roomy_model), "train.method": "sft"}
    settings |= {"tasks.source": {"generator": "seeds", "count": 10}}
    settings |= {"sample.environment": {"kind": "maze", "size": 2, "max_turns": 6}}
    for scorers in ({}, {"reward": "environment"}):
        recipe = workspace.project(settings | {"score.scorers": scorers}).recipe
        assert recipe.outcome_scorer.passing == recipe.metric.passing < 0.01
    workspace.run("score", settings)
    solved = workspace.sql(
        """FROM trajectories JOIN tasks USING (task_id)
        WHERE end_reason = 'solved' AND split = 'train'""",
        settings,
    )
    assert len(trained_rows(workspace, settings)) == len(solved) > 0


@pytest.mark.parametrize(
    ("guess", "word", "expected"),
    [("speed", "abide", "aaeae"), ("geese", "those", "aaarr"), ("llama", "label", "reeaa")],
)
def test_a_letter_is_marked_as_often_as_the_word_has_it(guess, word, expected):
    assert "".join(mark[0] for mark in marks(guess, word)) == expected


def test_an_invalid_guess_uses_a_turn_of_wordle():
    task = Task("t", "train", "Play.", "Crane")
    [won] = played("wordle", ["cranes", "Answer: **TRAIN**", "crane."], [task])
    assert heard(won)[1].startswith("That is not a five-letter word")
    assert heard(won)[2] == "t absent, r right, a right, i absent, n elsewhere"
    assert rewards(won) == [0, 0, 1] and "crane" not in "".join(heard(won)).lower()
    [lost] = played("wordle", ["?"], [task])
    assert (len(lost.turns), lost.end_reason) == (6, "max_turns")


@pytest.mark.parametrize("secrets", [RULES, Wordle()._words])
def test_no_secret_is_in_two_splits(secrets):
    drawn = [
        {
            secret_of(task, seed, secrets)
            for seed, task in enumerate(seeded(*range(300), split=split))
        }
        for split in ("train", "validation", "holdout")
    ]
    assert sum(map(len, drawn)) == len(set.union(*drawn)) and min(map(len, drawn)) > 1


def test_a_list_of_words_is_read_however_it_was_saved(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "w").write_text(text, encoding)
        return Wordle(words=str(tmp_path / "w"))._words

    assert read("Word\r\nCRANE\r\n\r\ncafés\r\n", "utf-16") == read('["crane", "cafés"]')
    assert read("crane;cafe\u0301s") == ("cafés", "crane")
    with pytest.raises(BadInputError, match="line 2: 'ox' is not a five-letter word"):
        read("crane\nox")


def test_a_hidden_rule_is_tested_and_then_stated_once():
    task = Task("t", "train", "Play.", "x < y < z")
    outcomes = {
        "Rule: `lambda x, y, z: z > y and not x >= y`.": 1,
        "rule: x + 1 <= y and y + 1 <= z": 0,  # the same for whole numbers alone
        "rule: x < y < z and z < 150": 0,
        "rule: __import__('os')": 0,
    }
    for stated, reward in outcomes.items():
        [one] = played("hidden_rule", ["test: 1, 2.5, 3", "Test (3 2 -1)", "Hm", stated], [task])
        assert heard(one)[1:3] == ["1, 2.5, 3: True.", "3, 2, -1: False."]
        assert rewards(one) == [0, 0, 0, reward]


def test_the_grammar_agrees_with_python_on_every_rule_and_no_two_rules_agree():
    triples = _probes()[::97]
    for rule in RULES:
        expected = [
            bool(eval(rule, dict(zip("xyz", row, strict=True)))) for row in triples.tolist()
        ]
        assert holds(rule, triples).tolist() == expected
    assert len({holds(rule, _probes()).tobytes() for rule in RULES}) == len(RULES)
    assert holds("9**9**9**9 > x / 0", np.zeros((1, 3))).tolist() == [False]
    for outside in (
        "x.real",
        "[x]",
        "w",
        "min(x)",
        "x << 2",
        "'a'",
        "x in y",
        "-" * 400 + "x",
        "x <",
    ):
        with pytest.raises(ValueError, match=r"^it "):
            holds(outside, triples)


def test_memory_shows_the_task_and_the_latest_turn_alone():
    inner = {"kind": "maze", "max_turns": 4}
    engine = Player(lambda _, turn: f"<memory>note {turn}, not down</memory> up")
    [one] = played({"kind": "memory", "environment": inner}, engine, seeded(0))
    assert contexts(one) == [request.prompt_ids for request in engine.requests]
    shown = [re.findall(r"note \d", engine.chat.decode(ids)) for ids in contexts(one)]
    assert shown == [[], ["note 1"], ["note 2"], ["note 3"]]
    assert all(text.startswith("A wall") for text in heard(one)[1:])


def test_joined_questions_get_a_share_and_each_turn_trains_in_its_own_context(
    workspace, roomy_model
):
    workspace.write_tasks([{"question": f"Q{n}?", "answer": "ab"[n % 2]} for n in range(21)])
    note = "<memory>a; a</memory>"
    settings = script([f"{note}{a}; {b}" for a in "ab" for b in "ab"])
    settings |= {"policy.model": str(roomy_model), "tasks.join": 2, "sample.max_tokens": 60}
    settings |= {"sample.environment": {"kind": "memory", "environment": {"max_turns": 4}}}
    settings |= {"train.method": "mdpo"}
    train_and_read(workspace, settings)
    splits = {row["task_id"]: row for row in workspace.sql("FROM tasks", settings)}
    questions = [q for row in splits.values() for q in re.findall(r"Q\d+", row["prompt"])]
    left_over = workspace.sql("FROM dropped WHERE reason = 'too_few_to_join'", settings)
    assert len(set(questions)) == len(questions) == 21 - len(left_over)
    scored = (
        "FROM scores JOIN turns USING (trajectory_id, turn) JOIN trajectories USING (trajectory_id)"
    )
    for row in workspace.sql(scored, settings):
        gold, given = splits[row["task_id"]]["answer"], row["text"].removeprefix(note)
        assert row["value"] == ((given[0] == gold[0]) + (given[-1] == gold[-1])) / 2
    other = workspace.project(settings | {"evaluate.environment": {"max_turns": 2}}).recipe
    assert other.evaluate.environment.environment.verifier.kind == "exact_parts"
    assert max(text.count(note) for text, _ in trained_rows(workspace, settings)) == 2
    assert workspace.run("sample", settings).manifest.counts["longest_context"] < 600


def test_reflections_score_each_attempt_and_the_last_is_the_answer(workspace, roomy_model):
    inner = {"kind": "retry", "verifier": "exact", "max_turns": 1}
    settings = script(["3", "4"], ["Hm."], ["3", "4"], ["Hm."], ["3", "4"])
    settings |= {"sample.environment": {"kind": "reflections", "environment": inner}}
    settings |= {"policy.model": str(roomy_model), "train.method": "awr", "credit": "mr_search"}
    workspace.write_tasks([{"question": f"Q{n}?", "answer": "3"} for n in range(6)])
    train_and_read(workspace, settings)
    rows = pl.DataFrame(
        workspace.sql(
            """SELECT trajectory_id, turn, text, reward, advantage FROM turns
        LEFT JOIN steps USING (trajectory_id, turn) JOIN advantages USING (trajectory_id, turn)
        ORDER BY ALL""",
            settings,
        )
    )
    assert set(rows.select("text", "reward").rows()) == {("3", 1), ("4", 0), ("Hm.", None)}
    assert rows.filter(turn=4)["advantage"].equals(rows.filter(turn=5)["advantage"])
    whole = workspace.sql(
        "SELECT value FROM scores WHERE turn IS NULL ORDER BY trajectory_id", settings
    )
    assert [row["value"] for row in whole] == rows.filter(turn=5)["reward"].to_list()
    assert not any("correct" in text for text, _ in trained_rows(workspace, settings))


def test_requirements_are_raised_one_at_a_time_and_forgetting_is_measured(workspace, roomy_model):
    wanted = [{"text": f"Say {letter}.", "pattern": letter} for letter in "abc"]
    workspace.write_tasks([{"prompt": f"Write {n}.", "requirements": wanted} for n in range(10)])
    settings = script(["a"], ["a b"], ["b c"]) | {"policy.model": str(roomy_model)}
    settings |= {"sample.environment": {"kind": "requirements", "max_turns": 3}}
    settings |= {"train": {"method": "awr", "allow_no_signal": True, "max_steps": 1}}
    figures = workspace.run("evaluate", settings).manifest.details["evaluations"]["reference"]
    assert [figures[name] for name in ("score", "forgetting", "drift")] == pytest.approx(
        [2 / 3, 1 / 3, 1 / 3]
    )
    [row, *_] = workspace.sql("FROM trajectories", settings)
    raised = [message["content"].split("\n- ")[1:] for message in row["messages"][2::2]]
    assert raised == [["Say b."], ["Say c."]]


def test_a_judge_marks_requirements_and_its_silence_is_no_zero(workspace, roomy_model, server):
    def judging(prompt):
        draft = fenced(prompt, "reply")
        return (
            "Perhaps"
            if draft == "?"
            else "Yes."
            if f"Say {draft[-1]}" in prompt or len(draft) > 1
            else "No"
        )

    server.script = judging
    workspace.write_tasks([{"prompt": f"Do {n}", "requirements": "Say a\nSay b"} for n in range(9)])
    partner = {name: value for name, value in server.judge("").items() if name != "kind"}
    settings = script(["a"], ["ab", "ab", "?"]) | {"policy.model": str(roomy_model)}
    settings |= {"sample.environment": {"kind": "requirements", "partner": partner}}
    workspace.run("score", settings | {"score.max_failure_rate": 0.9})
    rows = workspace.sql(
        """SELECT DISTINCT end_reason, value FROM scores JOIN trajectories USING (trajectory_id)
        WHERE turn IS NULL ORDER BY 1""",
        settings | {"score.max_failure_rate": 0.9},
    )
    assert [[*row.values()] for row in rows] == [["environment_failed", None], ["solved", 1]]


@pytest.mark.parametrize("settings", [{"credit": "gagpo"}, {"score.scorers": {"r": "environment"}}])
def test_what_reads_steps_is_refused_where_there_are_none(workspace, settings):
    with pytest.raises(BadInputError, match=r"this environment (gives none|does not give)"):
        workspace.check(settings)
