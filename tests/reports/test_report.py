"""The page: its figures, and that text stays text in a real browser."""

import math
import os
import re
import subprocess
from html.parser import HTMLParser

import polars as pl
import pytest

import driftline
from driftline import BadInputError
from driftline.derive.weights import tilted
from support.logs import attempts
from support.programs import program

HOSTILE = "</pre></details><img src=x onerror='document.title=1'><script>document.title=1</script>"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)
        self.text = "".join(text for _, text in self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_endtag(self, tag):
        self.tags.append((f"/{tag}", {}))

    def handle_data(self, text):
        self.texts.append((self.tags[-1][0] if self.tags else "", text))

    def within(self, tag):
        return [text for owner, text in self.texts if owner == tag]


def report(workspace, overrides=None):
    path = driftline.report(workspace.recipe, overrides=overrides, store=workspace.store)
    return Page(path.read_text())


def test_the_estimates_against_a_case_worked_by_hand():
    rows = {
        "task_id": list("aabb"),
        "total_return": [math.log(3), 0, 0, 0],
        "solved": [True, False, False, False],
    }
    kl = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    assert tilted(pl.DataFrame(rows), 1) == pytest.approx({"success": 0.75 / 2, "kl": kl / 2})


def test_before_training_it_shows_what_the_data_can_give(workspace):
    with pytest.raises(BadInputError, match="Nothing has been sampled"):
        report(workspace)
    workspace.run("score")
    page = report(workspace)
    assert page.within("h2") == [
        "Funnel",
        "The sample",
        "What the data can give",
        "Scorers",
        "Time and tokens",
        "Trajectories",
    ]
    assert "In-sample estimates" in page.text and "weigh, train, evaluate" in page.text

    share = workspace.run("weigh").manifest.details["effective_share"]
    [found] = workspace.sql(
        """SELECT avg(weight * (end_reason = 'solved')::INT) AS success,
            avg(weight * ln(weight)) AS kl,
            avg((end_reason = 'solved' AND n_turns = 1)::INT) AS at_once
        FROM weights JOIN trajectories USING (trajectory_id, task_id) JOIN tasks USING (task_id)
        WHERE split = 'train'"""
    )
    assert f"0.1 (weigh.beta){found['success']:.1%}{found['kl']:.2f}{share:.1%}" in page.text
    assert f"{found['at_once']:.1%} at the first turn" in page.text


def test_after_training_it_has_every_part_and_marks_only_trained_tokens(workspace):
    workspace.run()
    page = report(workspace)
    assert {"Before and after", "Training", "Weights"} < set(page.within("h2"))
    assert {"Loss", "Gain, with its 95% interval", "Task difficulty"} < set(page.within("h3"))
    assert "unaccounted" not in page.text
    links = [a.get("src") or a.get("href") for _, a in page.tags if a.keys() & {"src", "href"}]
    assert links and all(link.startswith(("data:image/svg+xml", "#")) for link in links)
    _, *marked = page.within("mark")
    assert all(re.fullmatch(r"\d+<\|im_end\|>", text) for text in marked)
    kinds = [attributes["class"] for tag, attributes in page.tags if tag == "details"]
    assert 0 < len(marked) == kinds.count("trained") < len(kinds)  # DRIFT trains one turn


@pytest.mark.parametrize(
    ("settings", "chart"),
    [
        ({"train.method": "mdpo", "rounds": 2}, "Length bias"),
        ({"train.method": "on_policy_sft", "rounds": 2}, "Success of each round's sample"),
        ({"train.method": "sft", "tasks.demonstration": "{answer}"}, "Loss"),
    ],
)
def test_the_other_methods(workspace, settings, chart):
    settings = settings | {"evaluate.greedy": False}
    workspace.run("evaluate", settings)
    assert chart in report(workspace, settings).within("h3")


def test_it_replaces_no_file_but_a_page(workspace):
    with pytest.raises(BadInputError, match=r"End it in \.html"):
        driftline.report(workspace.recipe, workspace.recipe, store=workspace.store)


def test_text_stays_text_in_a_browser(logs, tmp_path):
    browser = program("chromium", "Debian's chromium")
    logs.write(attempts(HOSTILE, reward=1) + attempts("\u202e$x$", reward=0))
    settings = {"name": HOSTILE, "score.scorers": {HOSTILE: "given"}}
    path = driftline.report(logs.recipe, build=True, overrides=settings, store=logs.store)
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    flags = ["--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet)]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    shown = subprocess.run(
        [browser, *flags, "--dump-dom", path.as_uri()], capture_output=True, text=True, check=True
    )
    page = Page(shown.stdout)
    assert page.within("title") == [f"{HOSTILE} · Driftline"]
    assert {f"assistant: {HOSTILE}\n", "assistant: \\u202e$x$\n"} < set(page.within("span"))
    assert not any(tag == "script" or "onerror" in attributes for tag, attributes in page.tags)
