"""Gold answers that cannot be read, right answers that are rejected, and a corrected verifier."""

import pytest

import driftline
from driftline import BadInputError, Verdict
from driftline.scorers.math.verifier import MathVerifier
from driftline.stages import credit
from driftline.store.jobs import Store
from support.scripted import script
from support.workspace import sums

PROSE = "more than she had before"


@pytest.fixture
def uncorrected(monkeypatch):
    """Runs with a first version of the verifier, which rejects everything that says `**`."""

    def run(workspace, until, settings):
        with monkeypatch.context() as patch:
            verify = MathVerifier.verify
            patch.setattr(MathVerifier, "verdicts_version", 1)
            patch.setattr(
                MathVerifier, "verify", lambda *a: Verdict(0.0) if "**" in a[2] else verify(*a)
            )
            return workspace.run(until, settings)

    return run


def test_a_corrected_verifier_scores_again_and_samples_nothing(workspace, uncorrected, capfd):
    settings = {"sample.sampler.layout": "**{}**", "sample.sampler.skill": 1, "tasks.validation": 0}
    settings |= {"train.allow_no_signal": True, "evaluate.greedy": False}
    old = uncorrected(workspace, "evaluate", settings)
    assert old.manifest.details["evaluations"]["reference"]["solved_by_turn"] == [0, 0, 0]
    total = len(workspace.sql("FROM trajectories", settings))
    workspace.take_calls()

    assert set(workspace.states(settings).values()) == {"done"}  # readers see what was stored
    assert not driftline.gc(store=workspace.store).removed
    assert workspace.sql("SELECT max(value) AS v FROM scores", settings) == [{"v": 0}]

    score = workspace.run("score", settings).manifest
    assert workspace.take_calls() == []
    assert workspace.sql("SELECT min(value) AS v FROM scores", settings) == [{"v": 1}]
    assert score.counts["dialogues_changed"] == total
    assert f"would have changed {total} of {total} stored dialogues" in capfd.readouterr().err

    new = workspace.run("evaluate", settings | {"reward.repeat_penalty": 0}).manifest
    returns = workspace.sql(
        "SELECT total_return FROM weights", settings | {"reward.repeat_penalty": 0}
    )
    assert {round(row["total_return"], 6) for row in returns} == {0.81}  # and not 1 + 0.9 + 0.81
    reference = new.details["evaluations"]["reference"]
    assert reference["solved_by_turn"] == [1, 1, 1] and reference["repeated"] == 0


def test_a_turn_that_was_told_wrong_earns_no_credit(workspace, uncorrected, monkeypatch):
    settings = {"sample.sampler.layout": "**{}**", "sample.sampler.skill": 1, "credit": "rise"}
    query = "SELECT DISTINCT turn, advantage FROM advantages ORDER BY turn"
    uncorrected(workspace, "score", settings)
    with monkeypatch.context() as patch:  # as a version did that neither counted nor zeroed them
        patch.setattr(credit, "as_earned", lambda scores, worst: scores)
        patch.setattr(credit, "_build", without_the_count)
        patch.setattr(Store, "rekey_if_wrong", lambda store, job, *_: job)
        workspace.run("credit", settings)
        assert [row["advantage"] for row in workspace.sql(query, settings)] == [1, 1, 1]
    workspace.run("credit", settings)
    assert [row["advantage"] for row in workspace.sql(query, settings)] == [0, 0, 1]


def without_the_count(context, draft, build=credit._build):
    build(context, draft)
    del draft.details["overruled_turns"]


def test_where_no_verdict_changes_nothing_else_is_done_again(workspace, uncorrected):
    uncorrected(workspace, "train", None)
    before = {one.manifest.stage: one.manifest for one in workspace.project().artifacts("train")}
    workspace.run("train")
    after = {one.manifest.stage: one.manifest for one in workspace.project().artifacts("train")}
    assert [stage for stage in before if before[stage].key != after[stage].key] == ["score"]
    assert not after["score"].warnings


def test_check_shows_how_gold_answers_are_read(workspace, capfd):
    odd = [{"question": "How long?", "answer": "7 (hours)"}, {"question": "And?", "answer": "2√3"}]
    workspace.write_tasks([*sums(20), *odd])
    workspace.check()
    shown = capfd.readouterr().err
    assert "'7 (hours)' as 7 h" in shown and "'2√3' as 2*sqrt(3)" in shown


def test_tasks_with_unreadable_gold_follow_skip_bad_rows(workspace):
    bad = [{"id": f"bad{n}", "question": f"What is {n} + 4?", "answer": PROSE} for n in range(9)]
    workspace.write_tasks([row | {"id": row["answer"]} for row in sums(20)] + bad)
    workspace.write_tasks([*sums(53)[50:], {"question": "Why?", "answer": PROSE}], "own.jsonl")
    with pytest.raises(BadInputError, match=r"9 of 29 gold answers.*skip_bad_rows"):
        workspace.check()
    settings = {"tasks.skip_bad_rows": True}
    settings["evaluate.tasks"] = {"source": "own.jsonl", "skip_bad_rows": True}
    assert workspace.run("evaluate", settings).manifest.counts["tasks"] == 3
    assert not [call for call in workspace.take_calls() if "bad" in call["id"]]
    dropped = workspace.sql("SELECT id FROM dropped WHERE reason = 'bad_row' ORDER BY id", settings)
    assert dropped == [{"id": row["id"]} for row in bad]
    driftline.gc(store=workspace.store)
    assert set(workspace.states(settings).values()) == {"done"}
    card = (workspace.release("data", settings).path / "README.md").read_text()
    assert "9 bad row" in card

    workspace.write_tasks(bad)
    with pytest.raises(BadInputError, match="9 of 9 gold answers"):
        workspace.check(settings | {"tasks.holdout": 0.5, "tasks.validation": 0})


def test_a_first_release_skips_unreadable_evaluation_tasks_as_a_second_does(workspace):
    workspace.write_tasks([*sums(53)[50:], {"question": "Why?", "answer": PROSE}], "own.jsonl")
    settings = {"evaluate.tasks": {"source": "own.jsonl", "skip_bad_rows": True}}
    assert [workspace.release("data", settings).path.name for _ in range(2)] == ["data@1"] * 2


def test_logs_with_unreadable_gold_follow_skip_bad_rows(logs):
    answers = {"pins": "12", "bags": "12 (paper bags)", "why": PROSE}
    rows = [{"id": n, "prompt": n, "answer": gold, "response": "12"} for n, gold in answers.items()]
    logs.write(rows).amend(trajectories={"skip_bad_rows": True})
    assert logs.scores() == {"pins": 1, "bags": 1}
    assert logs.sql("SELECT id, reason FROM dropped") == [{"id": "why", "reason": "bad_row"}]


@pytest.mark.parametrize(("verifier", "warns"), [("exact", True), ("math", False)])
def test_a_run_warns_if_rejected_replies_contain_the_gold_number(workspace, verifier, warns):
    workspace.write_tasks([{"question": f"Case {n}", "answer": "77 (figs)"} for n in range(8)])
    settings = script(["77", "76"]) | {"sample.environment": {"verifier": verifier, "max_turns": 1}}
    warnings = workspace.run("score", settings).manifest.warnings
    assert any("contain the gold answer's number" in warning for warning in warnings) == warns
