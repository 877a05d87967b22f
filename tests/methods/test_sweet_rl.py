"""A critic that sees the answer, trained by its own recipe, and the pairs that it ranks."""

import math

import polars as pl
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

from driftline import BadInputError
from driftline.derive.pairs import PairSpec
from driftline.derive.turn_pairs import half_pairs
from driftline.methods.sweet_rl import SweetCritic
from driftline.store.lineage import Lineage
from support.losses import Sequence, step_loss
from support.models import tiny_chat
from support.scripted import cued
from support.whole_way import train_and_read, trained_rows
from support.workspace import sums

ACTOR = {"train.method": "sweet_rl", "score.scorers.correct": "math"}
ACTOR |= {"score.scorers.critic": {"kind": "critic", "recipe": "critic.yaml"}}


def write_critic(workspace, **train):
    settings = yaml.safe_load(workspace.recipe.read_text())
    settings["train"] |= {"method": "sweet_critic", "max_steps": 2, "warmup": 0} | train
    (workspace.folder / "critic.yaml").write_text(yaml.safe_dump(settings))


def test_the_critics_loss_sums_each_turns_mean():
    chosen = Sequence([-1, -1, 0, -1], [1, 1, 0, 2], [-2, -3, 0, -2])  # S is 1.5 and 1
    rejected = Sequence([-2, -2], [1, 1], [-1, -2])  # S is -0.5
    loss = step_loss(SweetCritic(), [chosen], [rejected], margin=[1])
    assert loss.item() == pytest.approx(math.log(1 + math.exp(-0.3)))


def test_pairs_set_the_better_half_against_the_worse():
    names = list("abcdefg")
    turns = pl.DataFrame({"trajectory_id": names, "turn": 1})
    advantages = turns.with_columns(
        task_id=pl.lit("t"),
        history=pl.lit(None, str),
        advantage=pl.Series([1.0, 2, 3, 4, 5, 6, 7]),
        reason=pl.lit(None, str),
    )
    replies = turns.with_columns(reply="trajectory_id", draw=pl.Series([2, 9, 1, 0, 5, 4, 9]))
    pairs, dropped = half_pairs(advantages, replies, PairSpec(per_task=2))
    assert pairs.select("chosen_id", "rejected_id", "margin").rows() == [
        ("e", "a", 4),
        ("f", "c", 3),
    ]
    assert dropped.rows() == [(name, "not_drawn") for name in "bdg"]


def test_the_critic_is_trained_first_and_only_it_sees_the_answer(workspace, model_folder):
    workspace.write_tasks(sums(8))
    write_critic(workspace)
    settings = ACTOR | cued(("", ["90", "91", "92", "93"])) | {"train.max_steps": 1}
    settings |= {"sample.per_task": 1, "sample.branching.per_turn": 4}
    settings |= {"sample.environment.max_turns": 2}
    model, _, card = train_and_read(workspace, settings)
    project = workspace.project(settings)
    critic = project.critics["critic"].model
    assert critic.manifest in Lineage.of([model], workspace.store).manifests
    assert "model-labelled" in card
    query = "SELECT count(*) AS n FROM pairs GROUP BY task_id, turn"
    assert {row["n"] for row in workspace.sql(query, settings)} == {2}
    assert not any("Hidden" in text for text, _ in trained_rows(workspace, settings))

    query = """FROM advantages JOIN trajectories USING (trajectory_id, task_id)
    JOIN tasks USING (task_id) WHERE trajectory_id LIKE '%.2.3' ORDER BY trajectory_id, turn"""
    turns = workspace.sql(query, settings)
    row, chat = turns[0], tiny_chat()

    def mean_logprob(folder, messages):  # of the last reply's three tokens
        text = chat.tokenizer.apply_chat_template(messages, tokenize=False)
        ids = torch.tensor([chat.encode(text.rstrip())])
        logits = AutoModelForCausalLM.from_pretrained(folder)(ids).logits[0, -4:-1]
        return logits.log_softmax(-1).gather(1, ids[0, -3:, None]).mean().item()

    hidden = {"role": "system", "content": f"Hidden from the assistant: {row['answer']}"}
    informed = mean_logprob(critic.path, [hidden, *row["messages"]])
    expected = informed - mean_logprob(model_folder, row["messages"])
    assert (row["turn"], row["advantage"]) == (2, pytest.approx(expected, abs=1e-4))

    assert workspace.check({"tasks": None, "trajectories": "test@1", "train.method": "sweet_rl"})
    later = settings | {"policy.model": str(model.path)}  # the critic's reference stays its own
    workspace.run("credit", later)
    again = [turn["advantage"] for turn in workspace.sql(query, later)]
    assert again == pytest.approx([turn["advantage"] for turn in turns], abs=1e-5)

    workspace.recipe = workspace.folder / "critic.yaml"
    rows = trained_rows(workspace, {})
    assert all("Hidden from the assistant: " in text for text, _ in rows) and rows
    # Its reference has not seen that, so the first step's rewards are not 0, as DPO's would be.
    query = "SELECT value FROM training_log WHERE metric = 'rewards/chosen' ORDER BY step"
    assert abs(workspace.sql(query)[0]["value"]) > 1e-3


@pytest.mark.parametrize(
    ("critic", "settings", "message"),
    [
        ({}, {"score.scorers": {"correct": "math"}}, r"needs `critic: \{kind: critic\}`"),
        ({}, {"score.scorers": {"correct": "math"}, "sample.branching": "tree"}, "needs `critic"),
        ({"method": "mdpo"}, {}, "give critic.yaml train.method=sweet_critic"),
        ({"hidden": "{question}"}, {}, r"is trained to see \{question\}"),
        ({"hidden": "{plan}"}, {"score.scorers.critic.hidden": "{plan}"}, "plan"),
        ({}, {"score.scorers.critic.recipe": "r.yaml"}, "leads back to this recipe"),
    ],
)
def test_a_critic_that_cannot_work_is_refused(workspace, critic, settings, message):
    write_critic(workspace, **critic)
    with pytest.raises(BadInputError, match=message):
        workspace.check(ACTOR | settings)
