"""Success against the turn budget, and pass@k."""

from itertools import combinations
from statistics import fmean

import polars as pl
import pytest

import driftline
from driftline.derive.metrics import by_budget, pass_at
from driftline.reports.summaries import evaluation_table

QUICK = {"train.max_steps": 1, "evaluate.greedy": False, "evaluate.per_task": 6}
RATES = """SELECT budget, feedback, avg(solved::int) AS solved, max(turns_used) AS most
    FROM budget_evaluations WHERE model = 'reference' GROUP BY ALL ORDER BY ALL"""


def test_pass_at_k_is_the_mean_over_all_subsets():
    tasks = {"a": [1, 0, 0, 0, 0, 1], "b": [0] * 6, "c": [0, 1, 0]}
    rows = [(task, bool(solved)) for task, attempts in tasks.items() for solved in attempts]
    found = pass_at(pl.DataFrame(rows, ["task_id", "solved"], orient="row"))
    assert found == {
        str(k): pytest.approx(
            fmean(fmean(map(any, combinations(own, k))) for own in tasks.values() if len(own) >= k)
        )
        for k in (1, 2, 4, 6)
    }


def test_the_slope_and_what_feedback_adds():
    rates = {(True, 1): 1, (True, 2): 2, (True, 4): 4, (False, 1): 1, (False, 4): 3}
    rows = [(told, k, i < solved) for (told, k), solved in rates.items() for i in range(5)]
    figures = by_budget(
        pl.DataFrame([*rows, (True, 1, None)], ["feedback", "budget", "solved"], orient="row")
    )
    assert figures["solved"] == pytest.approx({"1": 0.2, "2": 0.4, "4": 0.8})
    assert (figures["slope"], figures["feedback_gain"]) == pytest.approx((0.2, 0.2))


def test_a_hidden_budget_costs_no_further_sampling(workspace):
    main = workspace.run("evaluate", QUICK).manifest.details["evaluations"]["reference"]
    assert workspace.take_calls()
    settings = QUICK | {"evaluate.budgets": 3}
    table = evaluation_table(workspace.run("evaluate", settings).manifest)
    assert workspace.take_calls() == []
    rates = workspace.sql(RATES, settings)
    assert [row["budget"] for row in rates] == [1, 2, 3]
    assert [row["solved"] for row in rates] == pytest.approx(main["solved_by_turn"])
    assert "solved with a budget of 2" in table and "pass@6" in table
    page = driftline.report(workspace.recipe, overrides=settings, store=workspace.store)
    assert "Success by budget" in page.read_text()


def test_an_announced_budget_gets_a_run_of_its_own(workspace):
    settings = QUICK | {"evaluate.budgets": [4, 1], "evaluate.environment": {"kind": "attempts"}}
    project = workspace.project(settings)
    workspace.run("evaluate", settings)
    runs = {step.name: step.artifact for step in project.steps()}
    for budget in (1, 4):
        played = runs[f"budget {budget}/trained"].read("trajectories").to_pylist()
        assert {row["messages"][0]["content"][:10] for row in played} == {f"You have {budget}"}
    assert [(row["budget"], row["most"]) for row in workspace.sql(RATES, settings)] == [
        (1, 1),
        (4, 4),
    ]


def test_a_teachers_tasks_are_also_played_without_its_hints(workspace, server):
    server.script = lambda prompt: "Go on."
    partner = {name: value for name, value in server.judge("").items() if name != "kind"}
    teacher = {"kind": "teacher", "partner": partner}
    settings = QUICK | {"evaluate.budgets": 2, "evaluate.environment": teacher}
    manifest = workspace.run("evaluate", settings).manifest
    assert len(workspace.sql(RATES, settings)) == 4
    runs = {step.name: step.artifact for step in workspace.project(settings).steps()}
    assert runs["budget 2/trained"].manifest.counts["hints_given"]
    assert "hints_given" not in runs["budget 2 without feedback/trained"].manifest.counts
    assert "points from feedback" in evaluation_table(manifest)
