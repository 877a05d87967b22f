"""Cards say what a release is, from its manifests alone."""

import re

import pytest
from huggingface_hub import DatasetCard, ModelCard
from markdown_it import MarkdownIt

from driftline.derive.statistics import overlap
from driftline.reports.cards import Card
from driftline.reports.funnel import funnel
from driftline.store.lineage import Lineage
from support.logs import attempts, dialogue
from support.whole_way import train_and_read
from support.workspace import sums

HOSTILE = "<script>x</script> | `a` **b** _c_ [d](http://e) ![f](g) $h$ &amp;\n# i\n```\n---\n\x1b"


def card_of(release):
    return (release.path / "README.md").read_text()


def test_a_data_card_has_its_facts_and_needs_only_the_manifests(workspace):
    workspace.write_tasks(sums(20) + sums(2))
    release = workspace.release(None, {"tasks.license": "CC-BY-4.0", "sample.top_p": 0.9})
    card, own = DatasetCard(card_of(release)), release.manifest
    assert (card.data.license, card.data.size_categories) == ("cc-by-4.0", ["n<1K"])
    [mean] = workspace.sql(
        """SELECT sum(len(token_ids)) / count(DISTINCT trajectory_id) AS x FROM turns
        JOIN trajectories USING (trajectory_id) JOIN tasks USING (task_id) WHERE split = 'train'""",
        {"sample.top_p": 0.9},
    )
    for fact in (
        r"source \| tasks.jsonl \(SHA-256",
        "Sampled from a local model, digest",
        r"top_p \| 0.9",
        r"correct \| computed by a program \| kind: math",
        r"tasks \| 22 rows \| 2 duplicate \| 15 train, 3 validation, 2 holdout",
        r"sample \| 20 tasks \| 2 held out \| 18 played, giving 72 trajectories",
        r"weight \| \S+ \| \S+ \| 1 \|",
        rf"tokens in the replies \| \S+ \| \S+ \| {mean['x']:.3g} \|",
        "Of 2 held-out prompts, 0 equal",
        "driftline release r.yaml test@1 --set tasks.license=CC-BY-4.0 --set sample.top_p=0.9",
    ):
        assert re.search(fact, card.text), fact
    assert "model-labelled" not in str(card)
    lineage = Lineage.within(release)
    assert str(Card(own.key, own.spec, own.details, lineage.inputs(own), lineage)) == card_of(
        release
    )


def test_a_judges_scores_are_model_labelled_even_a_release_later(logs, server):
    server.script = lambda prompt: "Score: 4"
    judge = server.judge("rubric", rubric=HOSTILE)
    logs.write(attempts("a", "b")).score_with(liked=judge)
    first = logs.release("judged@1")
    later = logs.release("again@1", {"trajectories": "judged@1", "score": None})
    for release in (first, later):
        assert "model-labelled" in DatasetCard(card_of(release)).data.tags
        assert re.search(r"\| liked.* \| model-labelled \|", card_of(release))
        assert judge["base_url"] not in card_of(release)


def test_users_text_stays_text(workspace):
    settings = {"sample.environment.feedback": HOSTILE, "tasks.license": HOSTILE}
    card = DatasetCard(card_of(workspace.release(None, settings)))
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(card.text)
    inline = [child for token in tokens for child in token.children or ()]
    assert {token.type for token in inline} == {"text", "code_inline"}
    assert [token.info for token in tokens if token.type == "fence"] == ["python", "sh"]
    assert HOSTILE.replace("\n", "↵").replace("\x1b", r"\x1b") in [t.content for t in inline]
    assert card.data.license == "other"


def test_a_model_card(workspace, server):
    server.script = lambda prompt: "Score: 4"
    settings = {
        "train.lora": {},
        "rounds": 2,
        "evaluate.metric": server.judge("rubric", rubric="?"),
    }
    card = ModelCard(card_of(workspace.release(None, settings, model=True)))
    assert "which goes back to a local model" in card.text
    assert "The scores are model-labelled, by the scorer rubric" in card.text
    assert (card.data.library_name, card.data.tags) == ("transformers", ["driftline", "drift"])
    for fact in ("solved by turn 3", "95% interval", "| lora.rank | 16 |", "trained on", "--model"):
        assert fact in card.text


@pytest.mark.parametrize(
    "settings",
    [
        {"weigh.drop_unsolved": True, "sample.sampler.skill": 0.15, "train.max_length": 120},
        {"train.method": "mkto", "pair.per_task": 3, "pair.rule": "best_worst"},
        {"train.method": "dmpo", "pair.rule": "expert", "tasks.demonstration": "{answer}"},
        {"train.method": "mdpo", "pair.per_task": 3, "rounds": {"count": 2, "previous": 1}},
        {"train.method": "sft", "tasks.demonstration": "{answer}"},
        {"train.method": "on_policy_sft", "rounds": 2},
    ],
)
def test_the_funnel_of_each_method_accounts_for_every_row(workspace, settings):
    release = workspace.release(None, settings | {"evaluate.greedy": False}, model=True)
    lineage = Lineage.within(release)
    steps = funnel(lineage.inputs(release.manifest), lineage)
    assert steps[-1].step.endswith("train")
    assert [(s.step, s.unaccounted) for s in steps if s.unaccounted or not s.entering] == []


@pytest.mark.parametrize("source", [{}, {"trajectories": "given@1"}])
def test_the_funnel_of_given_pairs_counts_those_that_are_held_out(logs, model_folder, source):
    sides = {"chosen": "a", "rejected": "b"}
    logs.write([{"prompt": dialogue(f"{n}?")} | sides for n in range(20)], holdout=0.3)
    logs.amend(train={"method": "mdpo"}, policy={"model": str(model_folder)}).release("given@1")
    text = card_of(logs.release(None, source, model=True))
    assert re.search(r"\| train \| 40 trajectories \| \d+ held out \|", text)
    assert "unaccounted" not in text


def test_the_card_follows_the_tasks_of_the_evaluation(workspace):
    workspace.release()
    leaky = workspace.release(None, {"evaluate.tasks": "tasks.jsonl"})
    assert "Of 20 held-out prompts, 15 equal" in card_of(leaky)


def test_overlap_counts_equal_and_close_prompts_apart():
    words = [f"w{n}" for n in range(20)]
    held_out = ["short", " ".join(words[:13]) + " more", " ".join(words[:12]) + " other", "new"]
    assert overlap(held_out, ["short", " ".join(words)]) == {"held_out": 4, "equal": 1, "close": 1}


def test_the_card_and_the_report_give_one_length_bias_also_after_training(logs, model_folder):
    # The rejected side has fewer characters, and at one token a byte, more tokens.
    rows = [{"prompt": f"Case {n}", "chosen": "abc", "rejected": "éé"} for n in range(4)]
    logs.write(rows).amend(policy={"model": str(model_folder)}, train={"method": "simpo"})
    _, page, card = train_and_read(logs, None)
    sentence = "The chosen side is the longer in 100.0% of the pairs, and the shorter in 0.0%."
    assert sentence in page and sentence in card
