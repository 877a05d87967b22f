"""Sampling from shared histories, and the three methods that train on it."""

import asyncio
import math
from statistics import fmean

import polars as pl
import pytest
import torch
from transformers import AutoModelForCausalLM

import driftline
from driftline import BadInputError, Completion
from driftline.core.records import replay
from driftline.derive.pairs import PairSpec
from driftline.derive.turn_pairs import sibling_pairs
from driftline.rollouts.branching.tree import Tree
from driftline.rollouts.branching.two_ways import TwoWays
from driftline.rollouts.dialogue import RolloutRunner, RolloutSpec
from support.models import tiny_chat
from support.scripted import TASK, Replies, ScriptEngine
from support.training import logged
from support.whole_way import groups_of, train_and_read, trained_rows
from support.workspace import sums

REFUEL, RISE = {"train.method": "refuel"}, {"train.method": "rise"}
TREE = {"sample.branching": {"kind": "tree", "width": 2}, "sample.per_task": 2}


def grow(branching, engine, count, **settings):
    runner = RolloutRunner(RolloutSpec(**settings), engine.chat, engine, (0,))
    return asyncio.run(branching.grow(runner, TASK, count))


@pytest.mark.parametrize("settings", [REFUEL, TREE | {"train.method": "awr"}])
def test_a_branch_has_its_parents_history_token_for_token(workspace, settings):
    chat, turns = tiny_chat(), set()
    for group in groups_of(workspace.run("sample", settings)):
        by_name = {one.trajectory_id: one for one in group}
        for one in group:
            assert replay(one.turns).ids == chat.encode(chat.render_finished(one.messages))[:-1]
            if one.branch.parent_id:
                parent, shared = by_name[one.branch.parent_id], one.branch.turn - 1
                own, other = one.turns[shared], parent.turns[shared]
                assert one.turns[:shared] == parent.turns[:shared]
                assert own.context_added == other.context_added and own.seed != other.seed
                turns.add(one.branch.turn)
    assert turns == {1, 2, 3}


def test_neither_of_two_ways_is_favoured_where_dialogues_end_early():
    engine = ScriptEngine([["5", "6"]], tiny_chat())
    group = grow(TwoWays(), engine, 500, environment={"verifier": "exact", "max_turns": 4})
    first, second = group[0::2], group[1::2]
    for side in (first, second):
        at_the_branch = (a.turns[b.branch.turn - 1] for a, b in zip(side, second, strict=True))
        assert fmean(turn.text == "5" for turn in at_the_branch) == pytest.approx(0.5, abs=0.06)
    horizons = {len(one.turns) for one in group if one.end_reason == "horizon"}
    assert horizons == {1, 2, 3}


def test_refuel_regresses_the_branch_turn_on_the_gap_in_reward(workspace):
    settings = REFUEL | {"train.eta": 3, "train.batch_size": 1000, "train.learning_rate": 1e-3}
    model, page, card = train_and_read(workspace, settings)
    pairs = workspace.sql(
        """SELECT margin, a.value - b.value AS gap FROM pairs JOIN tasks USING (task_id)
        JOIN scores a ON a.trajectory_id = chosen_id AND a.turn IS NULL
        JOIN scores b ON b.trajectory_id = rejected_id AND b.turn IS NULL WHERE split = 'train'""",
        settings,
    )
    assert {pair["margin"] for pair in pairs} == {0, 1}  # ties stay
    assert all(pair["margin"] == pair["gap"] for pair in pairs)
    expected = fmean((3 * pair["gap"]) ** 2 for pair in pairs)
    assert logged(model, "loss")[1] == pytest.approx(expected, rel=1e-4)
    rows = trained_rows(workspace, settings)
    assert rows
    for (text, reply), (other_text, other) in zip(rows[0::2], rows[1::2], strict=True):
        assert text.removesuffix(reply) == other_text.removesuffix(other) and reply != other
    assert "same reply" in card and "two_ways" in card.replace("\\", "")
    assert "They are branched" in page and "What the data can give" not in page


@pytest.mark.parametrize("forward", ["auto", "padded"])
def test_refuel_scores_at_the_sampling_temperature(workspace, model_folder, forward):
    settings = REFUEL | {"sample.temperature": 0.5, "train.forward": forward}
    row = workspace.run("reference", settings).read("reference_logprobs").to_pylist()[-1]
    played = (one for group in groups_of(workspace.run("sample", settings)) for one in group)
    turns = next(t for t in played if t.trajectory_id == row["trajectory_id"]).turns[: row["turn"]]
    ids, size = torch.tensor(replay(turns).ids), len(turns[-1].token_ids)
    logits = AutoModelForCausalLM.from_pretrained(model_folder)(ids[None]).logits[0, -size - 1 : -1]
    expected = (logits / 0.5).log_softmax(-1)[range(size), ids[-size:]].sum().item()
    assert row["logprobs"] == pytest.approx([expected], rel=1e-4)


def test_rise_goes_on_from_the_best_candidate(workspace):
    settings = RISE | {"sample.branching.candidates": [1, 12], "credit.rule.keep": "all"}
    settings |= {"sample.per_task": 2}
    _, _, card = train_and_read(workspace, settings)
    found = workspace.sql(
        """SELECT turn, value, round(weight, 1) AS weight, count(*) AS n FROM advantages
        JOIN scores USING (trajectory_id, turn) GROUP BY ALL ORDER BY ALL""",
        settings,
    )
    assert [tuple(row.values())[:3] for row in found] == [(1, 0, 1), (1, 1, 12.2), (2, 1, 12.2)]
    assert f"{11 * found[-1]['n']} candidates passed over" in card


def test_a_tree_draws_its_least_sure_turns_again():
    class Unsure(Replies):
        async def generate(self, request):
            completion = await super().generate(request)
            turn = chat.decode(request.prompt_ids).count("assistant")
            doubt = {("t/0", 1): 3.0, ("t/1", 2): 2.9, ("t/0", 3): 2.0}
            logprob = -doubt.get((request.trajectory_id, turn), 0.1)
            return Completion(completion.token_ids, [logprob] * len(completion.token_ids))

    chat = tiny_chat()
    engine = Unsure(chat, "6")
    engine.chat = chat
    group = grow(Tree(expansions=2, width=1, sibling_penalty=0.5), engine, 2)
    # 3.0 - 0.5 loses to 2.9, and then wins once that turn has a sibling too.
    assert [(one.branch.parent_id, one.branch.turn) for one in group[2:]] == [
        ("t/1", 2),
        ("t/0", 1),
    ]
    assert len(grow(Tree(), engine, 10)) == 22


def test_a_trees_siblings_are_paired_for_dpo(workspace):
    settings = TREE | {"train.method": "mdpo"}
    model, _, _ = train_and_read(workspace, settings)
    assert logged(model, "loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    [counts] = workspace.sql("SELECT count(*) AS n FROM advantages", settings)
    assert counts["n"] == workspace.run("sample", settings).manifest.counts["turns"]
    [pair] = workspace.sql("FROM pairs ORDER BY turn DESC LIMIT 1", settings)
    place = {"overrides": settings, "store": workspace.store}
    shown = str(driftline.show(workspace.recipe, pair["chosen_id"], **place))
    assert f"chosen in a pair with {pair['rejected_id']} at turn {pair['turn']}" in shown
    assert workspace.run("train", TREE | {"train.method": "mkto"}).manifest.counts["steps"]


def test_siblings_with_equal_replies_count_as_one_and_a_cut_off_one_never_wins():
    rows = [
        ("a", 1, 2.0, None),
        ("b", 1, -2.0, None),
        ("c", 2, 1.0, None),
        ("d", 3, 5.0, "cut_off"),
    ]
    table = pl.DataFrame(rows, ["trajectory_id", "reply", "advantage", "reason"], orient="row")
    table = table.with_columns(task_id=pl.lit("t"), history=pl.lit(None, str), turn=1)
    replies = table.select("trajectory_id", "turn", "reply")
    pairs, dropped = sibling_pairs(table.drop("reply"), replies, PairSpec(capped_losers=True))
    assert pairs.rows() == [("t", "c", "a", 1.0, 1)]
    assert dropped.rows() == [("b", "not_drawn"), ("d", "not_drawn")]


def test_branches_are_reused_with_their_marks_and_survive_a_release(workspace):
    first = groups_of(workspace.run("sample", REFUEL))
    workspace.take_calls()
    workspace.write_tasks(sums(24))
    again = groups_of(workspace.run("sample", REFUEL))
    assert first and all(group in again for group in first)
    sampled = {call["id"].partition("/")[0] for call in workspace.take_calls()}
    assert sampled and sampled.isdisjoint(group[0].task_id for group in first)
    workspace.release("forks", REFUEL)
    imported = {"tasks": None, "trajectories": "forks@1", "sample": None}
    rows = workspace.run("train", imported | REFUEL).manifest.counts["trained_tokens"]
    assert rows == workspace.run("train", REFUEL).manifest.counts["trained_tokens"] > 0
    with pytest.raises(BadInputError, match="drift holds only for plain samples"):
        workspace.project(imported)


def test_a_release_brings_its_temperature_and_keeps_its_ties_for_refuel(workspace):
    workspace.release("forks", REFUEL | {"sample.temperature": 0.5})
    imported = {"tasks": None, "trajectories": "forks@1", "sample": None}
    workspace.run("tasks", imported | REFUEL)
    assert workspace.project(imported | REFUEL).settled().train.method.temperature == 0.5
    for method, margins in (("refuel", {0, 1}), ("mdpo", {1})):
        pairs = workspace.run("pair", imported | {"train.method": method}).read("pairs")
        assert set(pairs["margin"].to_pylist()) == margins
    with pytest.raises(BadInputError, match="these pairs hold ties"):
        workspace.project(imported | {"train.method": "mdpo", "pair.rule": "given"})


def test_a_released_tree_keeps_its_rules(workspace):
    workspace.release("tree", TREE | {"train.method": "awr"})
    imported = {"tasks": None, "trajectories": "tree@1", "sample": None, "train.method": "awr"}
    for settings, rule in (({"credit.beta": 0.5}, "tree"), (RISE, "rise")):
        assert workspace.run("credit", imported | settings).manifest.spec["rule"]["kind"] == rule
    pairs = workspace.run("pair", imported | {"train.method": "mdpo"})
    assert pairs.manifest.spec["rule"] == "siblings"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (TREE, "drift holds only for plain samples"),
        (REFUEL | {"sample.branching": None}, "Sample with sample.branching"),
        (REFUEL | {"pair.rule": "random"}, "Choose `branches`"),
        (RISE | {"sample.environment": "single", "score.scorers.s": "math"}, "Give it one"),
        (RISE | {"rounds": {"count": 2, "previous": 1}}, "rounds.previous"),
    ],
)
def test_what_does_not_suit_branches_is_refused(workspace, settings, message):
    with pytest.raises(BadInputError, match=message):
        workspace.project(settings)
