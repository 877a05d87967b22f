"""Where a gain comes from, and the warning when it is a loss, wherever an evaluation is shown."""

import json
import re
import shutil

import numpy as np
import polars as pl
import pytest

import driftline
from driftline import Completion, Engine, Sampler
from driftline.api import comparing
from driftline.derive.gains import SUCCESS, gain_lines, loss_warning
from driftline.derive.metrics import gain_parts, gains_by_cut_offs, paired_gain, tool_use
from driftline.executor.runner import Runner
from driftline.executor.worker import WorkerRequest
from driftline.models.chat import Chat
from driftline.store.manifests import Manifest
from support.models import save_tiny
from support.workspace import TESTS, Workspace, sums

LOSS = "significantly worse than the reference on the holdout tasks"


def attempts(reference, trained):
    """A word is a task, and a letter an attempt: Right, Wrong, Cut off, ? for no score, or r for
    right after one reply that was cut off, and c for wrong after three."""
    solved = {"R": True, "r": True, "?": None}
    rows = [
        (model, str(task), solved.get(letter, False), {"C": 1, "r": 1, "c": 3}.get(letter, 0))
        for model, words in (("reference", reference), ("trained", trained))
        for task, word in enumerate(words.split())
        for letter in word
    ]
    frame = pl.DataFrame(rows, ["model", "task_id", "solved", "cut_off"], orient="row")
    return frame.with_columns(reward=pl.col("solved").cast(pl.Float64))


@pytest.mark.parametrize(
    ("reference", "trained", "cut_offs", "answers"),
    [
        ("R W C C", "R W R W", 0.25, 0),  # as often right as before, when it finishes
        ("W W C C", "C C R R", 0, 0.5),  # as often cut off as before
        ("C C C C", "R R R W", 0.75, 0),
        ("c c c c", "r r r r", 1, 0),
        ("R R R R", "C C R W", -0.375, -0.375),
        ("R " * 10 + "W " * 15 + "C " * 25, "R " * 27 + "W " * 18 + "C " * 5, 0.2, 0.14),
    ],
)
def test_the_parts_of_a_gain_worked_by_hand(reference, trained, cut_offs, answers):
    parts = gain_parts(attempts(reference, trained), "solved")
    assert parts == pytest.approx({"cut_offs": cut_offs, "answers": answers})


def test_the_parts_add_up_with_several_attempts_and_failed_scores():
    letters = np.random.default_rng(0).choice(list("RWCrc??"), (2, 40, 2))
    rows = attempts(*(" ".join(map("".join, tasks)) for tasks in letters))
    whole = paired_gain(rows, "solved")
    assert whole["tasks"] < 40 and whole["mean"] != 0
    assert sum(gain_parts(rows, "solved").values()) == pytest.approx(whole["mean"])


def test_one_cut_off_of_either_model_takes_a_task_out_of_the_gain_without_them():
    figures = gains_by_cut_offs(attempts("WW WR WC WW ??", "RR RR RR Rr RR"))
    assert figures["gain_without_cut_offs"] == {"mean": 0.75, "low": 0.5, "high": 1, "tasks": 2}


def test_the_printed_parts_add_up_to_the_printed_gain():
    results = {"gain": {"mean": 2 / 3}, "gain_parts": {"cut_offs": 1 / 3, "answers": 1 / 3}}
    assert SUCCESS.parts(results) == ("+33.3", "+33.4")


def test_tool_use_counts_attempts_and_failures_count_calls():
    statuses = ["error", "ok", None, "timeout", "not_run", None, None]
    turns = pl.LazyFrame({"trajectory_id": list("aaabbcd"), "tool_status": statuses})
    assert tool_use(turns) == {"tool_use": 0.5, "failed_calls": 0.5}


def evaluation_of(rows, is_graded=False, is_last=True):
    whole = {"gain": paired_gain(rows, "solved"), "score_gain": paired_gain(rows, "reward")}
    spec = {"is_graded": is_graded, "is_last": is_last, "split": "holdout"}
    return Manifest.model_construct(
        spec=spec | {"tables": {"evaluations": {"temperature": 0}}},
        details={"evaluations": whole | gains_by_cut_offs(rows)},
    )


def test_it_says_so_where_no_task_is_left():
    *_, last = gain_lines(evaluation_of(attempts("C R", "R C")), "evaluations")
    assert last == "on every task, at least one of the models was cut off"
    assert list(gain_lines(evaluation_of(attempts("R ?", "? R")), "evaluations")) == []


@pytest.mark.parametrize(
    ("reference", "trained", "is_last", "warns"),
    [
        ("R " * 5, "W " * 5, True, True),
        ("R " * 5, "W " * 5, False, False),
        ("R " * 4, "W " * 4, True, False),
        ("R " * 20, "W " * 2 + "R " * 18, True, False),
        ("W " * 20, "R " * 20, True, False),
    ],
)
def test_only_a_significant_loss_of_the_last_model_warns(reference, trained, is_last, warns):
    assert bool(loss_warning(evaluation_of(attempts(reference, trained), is_last=is_last))) == warns


def test_a_graded_metric_goes_by_its_score():
    scores = pl.when(model="trained").then(0.25).otherwise(0.75)
    evaluation = evaluation_of(attempts("W " * 6, "W " * 6).with_columns(reward=scores), True)
    assert "Change in score: -0.5 (95% interval -0.5 to -0.5), greedy." in loss_warning(evaluation)
    lines = gain_lines(evaluation, "evaluations")
    assert "of that gain: +0 from fewer cut-offs, -0.5 from better answers" in lines


class Forgetful(Sampler):
    """The starting model searches, and then answers rightly. A trained one no longer searches:
    it runs into the cap on every fourth sum, and guesses wrongly on the others."""

    async def start(self, policy, context_limit):
        return ForgetfulEngine(Chat.load(policy), is_trained=bool(policy.inputs))


class ForgetfulEngine(Engine):
    def __init__(self, chat, is_trained):
        self.chat, self.is_trained = chat, is_trained

    async def generate(self, request):
        prompt = self.chat.decode(request.prompt_ids)
        number = int(re.search(r"(\d+) \+ 3", prompt)[1])
        if self.is_trained:
            reply = "<answer>0</answer>" if number % 4 else "hm " * 40
        elif "<information>" in prompt:
            reply = f"<answer>{number + 3}</answer>"
        else:
            reply = "<search>sums</search>"
        ids = [*self.chat.encode(reply), request.stop_ids[0]][: request.max_tokens]
        return Completion(ids, [-1.0] * len(ids))


HARMFUL = {
    "sample.sampler": {"kind": "test_gains:Forgetful"},
    "sample.environment": {"kind": "search", "corpus": "passages.jsonl", "instructions": ""},
    "sample.max_tokens": 30,
    "sample.per_task": 1,
    "train.method": "sft",
    "evaluate.tasks": "held_out.jsonl",
    "evaluate.greedy": False,
}


@pytest.fixture(scope="module")
def harmed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harmed")
    place = Workspace(folder / "work", save_tiny(folder / "model"))
    place.write_tasks([{"text": "All about sums."}], "passages.jsonl")
    place.write_tasks(sums(28)[20:], "held_out.jsonl")
    place.run("evaluate", HARMFUL)
    return place


def as_an_earlier_version_stored_it(place, folder):
    """Its tables were the same, and its manifest had fewer figures."""
    copy = Workspace(folder, None)
    shutil.copytree(place.folder, copy.folder, dirs_exist_ok=True)
    evaluation = copy.project(HARMFUL).artifacts()[-1]
    figures = evaluation.manifest.details["evaluations"]
    for name in figures.keys() - {"reference", "trained", "gain", "score_gain"}:
        del figures[name]
    for model in ("reference", "trained"):
        del figures[model]["tool_use"], figures[model]["failed_calls"]
    (evaluation.path / "manifest.json").write_text(evaluation.manifest.signed().model_dump_json())
    return copy


@pytest.fixture(params=["new", "stored earlier"])
def shown(request, harmed, tmp_path):
    if request.param == "new":
        return harmed
    return as_an_earlier_version_stored_it(harmed, tmp_path / "old")


def test_a_finished_run_shows_the_figures_and_warns_again(shown, capsys):
    result = driftline.run(shown.recipe, overrides=HARMFUL, store=shown.store)
    said = capsys.readouterr().err
    assert re.search(rf"evaluate: .*already done\)\nwarning: .*{LOSS}", said)
    assert " s)" not in said
    for line in (
        r"attempts that call a tool +100.0% +0.0%",
        r"tool calls that fail +0.0% +-",
        r"gain in success: -100.0 points",
        r"of that gain: -12.5 from fewer cut-offs, -87.5 from more right answers",
        r"gain on the 6 tasks where neither model was cut off: -100.0 points \(95%",
        rf"warning: .*{LOSS}",
    ):
        assert re.search(line, result.report), result.report
    figures = json.loads(json.dumps(result.evaluation))["evaluations"]
    assert figures["gain_parts"] == {"cut_offs": -0.125, "answers": -0.875}
    assert figures["reference"]["tool_use"] == 1


def test_the_card_and_the_report_open_with_the_warning(shown):
    card = (shown.release(None, HARMFUL, model=True).path / "README.md").read_text()
    assert re.search(rf"\n# test-model@1\n\n> \*\*Warning:\*\* .*{LOSS}", card)
    page = driftline.report(shown.recipe, overrides=HARMFUL, store=shown.store).read_text()
    assert re.search(rf"</h1>\s*<p .*{LOSS}", page)
    for text in (card, page):
        assert "-12.5 from fewer cut-offs, -87.5 from more right answers" in text
        assert "Gain on the 6 tasks where neither model was cut off" in text
        assert "attempts that call a tool" in text
    assert re.search(r"temperature 1</td>.*>-12.5</td>.*>-87.5</td>.*>6</td>", page)
    assert driftline.verify(store=shown.store).damage == []


def test_compare_has_the_columns_and_the_warning(shown):
    comparison = comparing.compare({"sft": Runner(shown.project(HARMFUL), WorkerRequest.execute)})
    _, header, _, row, _, warning = (re.split(" {2,}", x) for x in str(comparison).splitlines())
    cells = dict(zip(header, row, strict=True))
    assert cells["from cut-offs"] == "-12.5"
    assert cells["without cut-offs"] == "-100.0 (-100.0 to -100.0) on 6"
    assert cells["calls a tool"] == "0.0%"
    assert re.match(rf"warning: sft: .*{LOSS}", *warning)


def test_the_first_releases_evaluation_gets_the_figures_and_has_no_tools(tmp_path):
    place = Workspace(tmp_path / "work", None)
    original = TESTS / "data" / "store-format-1"
    shutil.copytree(original, place.folder, symlinks=True, dirs_exist_ok=True)
    report = driftline.run(place.recipe, store=place.store).report
    assert "gain on the 4 tasks where neither model was cut off" in report
    assert "of that gain: +0.0 from fewer cut-offs" in report
    assert "tool" not in report.partition("model: ")[0] and "warning" not in report
