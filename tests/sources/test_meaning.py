"""Logs are not taken to mean more than they say: of success, of tasks, and of splits."""

import json
import shutil

import pytest

from driftline import BadInputError
from driftline.sources import formats
from driftline.stages.shared import logs as log_stages
from support.logs import dialogue
from support.producers import said

RATED = [
    {"id": f"{p}{n}", "prompt": p, "response": str(n), "score": n} for p in "ab" for n in (1, 2, 5)
]


@pytest.mark.parametrize(
    "settings",
    [
        {"train.method": "sft"},
        {"train.method": "nft"},
        {"train.method": "mkto", "pair.labels": "threshold"},
    ],
)
def test_a_method_that_goes_by_success_asks_for_the_threshold_of_ratings(logs, settings):
    with pytest.raises(BadInputError, match=r"run from 1 to 5.*pass_at"):
        logs.write(RATED).run("score", settings)


@pytest.mark.parametrize(
    "threshold",
    [{"trajectories.pass_at": 4}, {"score.scorers.stars": {"kind": "given", "pass_at": 4}}],
)
def test_with_a_threshold_low_ratings_are_no_successes(logs, threshold):
    settings = threshold | {"train.method": "nft"}
    logs.write(RATED).run("group", settings)
    assert logs.column("SELECT trajectory_id FROM groups WHERE solved ORDER BY 1", settings) == [
        "a5",
        "b5",
    ]


def test_ranking_needs_no_threshold_and_nor_do_two_values(logs, capsys):
    assert logs.write(RATED).run("pair", {"train.method": "mdpo"}).manifest.counts["pairs"] == 2
    assert "unclear which are successes" in capsys.readouterr().err
    logs.write([row | {"score": 10 * (row["score"] == 5)} for row in RATED]).run(
        "score", {"train.method": "sft"}
    )
    assert "unclear" not in capsys.readouterr().err


def tasks_of(logs, settings=None):
    logs.run("tasks", settings)
    return logs.column(
        "SELECT list(trajectory_id ORDER BY 1) FROM logs GROUP BY task_id ORDER BY 1", settings
    )


def test_an_id_that_is_reused_for_another_prompt_is_another_task(logs):
    prompts = {"a": "Capital of Peru?", "b": "capital  of peru?", "c": "Write a poem"}
    rows = [
        {"id": k, "task_id": 1, "prompt": v, "response": k, "answer": v[0].lower()}
        for k, v in prompts.items()
    ]
    assert tasks_of(logs.write(rows)) == [["a", "b"], ["c"]]
    assert (
        "1 task id(s), such as '1', are used for unlike" in logs.run("tasks").manifest.warnings[0]
    )
    trusted = {"trajectories.known_by": "task_id", "trajectories.answer": ""}
    assert tasks_of(logs, trusted) == [["a", "b", "c"]]


def test_a_simulated_users_wordings_are_one_task_within_one_file(logs):
    def row(name):
        return {
            "id": name,
            "task_id": 1,
            "messages": dialogue(f"Hi, {name}", "Yes?", "Help", "Done"),
        }

    logs.write_tasks([row("c")], "more.jsonl")
    assert tasks_of(logs.write([row("a"), row("b")], source="*.jsonl")) == [["a", "b"], ["c"]]


def repeated_prompts():
    return [
        {
            "task_id": f"{copy}-{n}",
            "system": f"v{copy}",
            "prompt": f"What is {n}{' ' * copy}?".replace(" ?", "  ?"),
            "response": "a",
        }
        for n in range(30)
        for copy in range(1, 6)
    ]


def test_no_prompt_is_in_two_splits_and_the_shares_hold(logs):
    counts = (
        logs.write(repeated_prompts(), holdout=0.3, validation=0.1).run("tasks").manifest.counts
    )
    spread = "SELECT count(DISTINCT split) FROM tasks GROUP BY regexp_extract(prompt, '\\d+')"
    assert logs.column(spread) == [1] * 30
    assert 20 <= counts["holdout"] <= 70 and counts["logs"] == 150


def test_an_opening_that_most_tasks_share_is_trained_on_unless_it_hides_answers(logs):
    rows = [{"task_id": n, "prompt": "Guess!", "response": "a"} for n in range(40)]
    assert logs.write(rows, holdout=0.5).run("tasks").manifest.counts["train"] == 40
    secrets = [row | {"answer": row["task_id"]} for row in rows]
    assert 10 < logs.write(secrets).run("tasks").manifest.counts["train"] < 30


def test_a_file_that_a_method_would_pass_over_is_named(logs):
    logs.write_tasks([{"prompt": "Q", "chosen": "a", "rejected": "b"}], "pairs.jsonl")
    logs.write_tasks([{"question": "no reply"}], "tasks.jsonl")
    logs.write([{"prompt": "R", "response": "a"}], source="*.jsonl", skip_bad_rows=True)
    warnings = " ".join(logs.run("tasks").manifest.warnings)
    assert "No row of tasks.jsonl could be read" in warnings
    assert "logs.jsonl give(s) no pairs" in warnings and "trajectories.mix" in warnings


def test_files_of_one_name_in_a_folder_with_a_comma_stay_apart(logs):
    for folder, row in {"a": {"reward": 1}, "b": {}}.items():
        (logs.folder / "runs, v2" / folder).mkdir(parents=True)
        logs.write_tasks(
            [{"prompt": folder, "response": "x"} | row], f"runs, v2/{folder}/log.jsonl"
        )
    [warning] = logs.amend(trajectories={"source": "runs, v2"}).run("tasks").manifest.warnings
    assert "files, b/log.jsonl give(s) no rewards" in warning


def test_the_rows_of_a_wrapped_list_are_of_one_file(logs):
    rows = [{"task_id": 1, "messages": dialogue(hello, "a", "And?", "b")} for hello in ("Hi", "Ho")]
    (logs.folder / "logs.json").write_text(json.dumps({"data": rows}))
    logs.amend(trajectories={"source": "logs.json"}).run("tasks")
    assert logs.column("SELECT task_id FROM tasks") == ["1"]


def test_an_import_of_an_earlier_version_is_kept_unless_it_lost_something(logs, monkeypatch):
    def earlier(rows):
        shutil.rmtree(logs.store, ignore_errors=True)
        with monkeypatch.context() as patch:
            patch.setattr(formats, "FORMATS", ())
            patch.setattr(log_stages, "_READERS", "another mark")
            return logs.write(rows).run("tasks").path

    row = {"messages": dialogue("Hi", "Hello", "Bye")}
    assert earlier([row]) == logs.run("tasks").path
    assert (
        earlier([row | {"choices": [{"message": said("assistant", "See you")}]}])
        != logs.run("tasks").path
    )
    assert "See you" in logs.column("SELECT messages FROM logs")[0]
