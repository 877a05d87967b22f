"""Each method from a recipe: pairs, labels, reference values, demonstrations and warm starts."""

import json
import math

import pytest
import yaml
from transformers import AutoModelForCausalLM

import driftline
from driftline import BadInputError
from driftline.core.records import token_sequences
from driftline.stages import reference as reference_stage
from driftline.store.rows import stream_groups
from driftline.training import loading
from driftline.training import model as training_model
from support.models import reference_logprobs, tiny_chat, tiny_model, trl_template
from support.training import logged
from support.workspace import sums

MDPO, DMPO, MKTO = ({"train.method": method} for method in ("mdpo", "dmpo", "mkto"))
SFT = {"train.method": "sft"}
SHOWN = {"tasks.demonstration": "{solution}"}


@pytest.fixture
def scored_rows(monkeypatch):
    """Grows by each row that the reference model is run on."""
    rows, compute = [], training_model.reference_logprobs
    monkeypatch.setattr(
        training_model,
        "reference_logprobs",
        lambda m, new, **how: rows.extend(new) or compute(m, new, **how),
    )
    return rows


def stages(workspace, overrides=None):
    return [entry.stage for entry in workspace.project(overrides).status()]


def test_one_sample_and_one_reference_pass_feed_every_method(workspace, scored_rows):
    workspace.run("train")
    workspace.take_calls()
    first_losses = {"mdpo": math.log(2), "dmpo": math.log(2), "mkto": 0.5}
    for method, first_loss in first_losses.items():
        trained = workspace.run("train", {"train.method": method, "train.epochs": 3})
        assert logged(trained, "loss")[1] == pytest.approx(first_loss, abs=1e-5)
        assert list(logged(trained, "rewards/margins").values())[-1] > 0.1
        assert logged(trained, "eval_rewards/chosen")
    pairs = len(workspace.sql("FROM pairs", MDPO))
    assert len(scored_rows) == 4 * pairs  # each side once, and once with KTO's partner
    workspace.run("train", DMPO | {"train.beta": 0.5, "train.gamma": 0.2})
    workspace.run("train", SFT)
    assert len(scored_rows) == 4 * pairs
    assert workspace.take_calls() == []


@pytest.mark.parametrize("method", ["mdpo", "mkto"])
def test_the_published_schedule_runs_with_lora_in_bfloat16_and_keeps_the_best(workspace, method):
    settings = {"method": method, "warmup": 2, "epochs": 3, "validate_every": 1, "keep_best": True}
    settings |= {"lora": {}, "precision": "bfloat16", "gradient_checkpointing": True}
    trained = workspace.run("train", {f"train.{name}": value for name, value in settings.items()})
    assert list(logged(trained, "learning_rate").values())[:3] == [0, 0.005, 0.01]
    losses = logged(trained, "eval_loss")
    assert trained.manifest.details["kept_step"] == min(losses, key=losses.get)
    assert max(logged(trained, "rewards/margins").values()) > 0.1


def test_a_recipe_lists_its_methods_stages_and_builds_others_on_request(workspace):
    assert stages(workspace) == ["tasks", "sample", "score", "weigh", "train", "evaluate"]
    assert stages(workspace, MDPO)[3:] == ["pair", "reference", "train", "evaluate"]
    workspace.run("pair")
    assert workspace.states()["weigh"] == "missing"
    winners = workspace.sql(
        """SELECT DISTINCT a.end_reason AS chosen, b.end_reason AS rejected FROM pairs p
        JOIN trajectories a ON (a.trajectory_id, a.task_id) = (chosen_id, p.task_id)
        JOIN trajectories b ON (b.trajectory_id, b.task_id) = (rejected_id, p.task_id)"""
    )
    assert winners == [{"chosen": "solved", "rejected": "max_turns"}]
    with pytest.raises(BadInputError, match="drift has no reference stage"):
        workspace.run("reference")


def test_every_trajectory_is_paired_or_counted(workspace):
    overrides = {"pair": {"rule": "best_worst", "rank_by": "return", "per_task": 2}}
    counts = workspace.run("pair", overrides).manifest.counts
    [distinct] = workspace.sql("SELECT count(DISTINCT (task_id, messages)) AS n FROM trajectories")
    assert counts["dropped_duplicate"] == 72 - distinct["n"] > 0
    assert sum(n for name, n in counts.items() if name != "pairs") == 72
    assert len(workspace.sql("FROM dropped", overrides)) == 72 - counts["paired"]
    workspace.run("weigh")
    [gaps] = workspace.sql(
        """SELECT max(abs(margin - a.total_return + b.total_return)) AS error FROM pairs
        JOIN weights a ON a.trajectory_id = chosen_id
        JOIN weights b ON b.trajectory_id = rejected_id""",
        overrides,
    )
    assert gaps["error"] < 1e-12


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sample.sampler.skill": 1}, r"45 duplicate\. .*\n  15 no loser\. "),
        ({"sample.sampler.skill": 0}, r"\d+ no winner\. Check the gold answers"),
        ({"sample.max_tokens": 1}, r"60 unfinished\. .*pair\.capped_losers"),
        ({"pair.margin": 2}, r"below margin\. Lower pair\.margin"),
    ],
)
def test_zero_pairs_is_an_error_that_says_why(workspace, overrides, message):
    with pytest.raises(BadInputError, match=f"(?s)give no pair.*{message}"):
        workspace.run("train", MDPO | overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (MDPO | {"sample.per_task": 1}, "needs several that differ"),
        (DMPO | {"sample.temperature": 0}, "needs several that differ"),
        (MKTO | {"rounds": {"count": 2, "tasks": 1}}, "at least two training tasks"),
        (MDPO | {"train.trl.ld_alpha": 0.5}, "train.trl.ld_alpha: not an argument"),
        (MDPO | {"pair.rule": "expert"}, "Set tasks.demonstration"),
    ],
)
def test_hopeless_settings_are_refused_before_sampling(workspace, overrides, message):
    with pytest.raises(BadInputError, match=message):
        workspace.run(overrides=overrides)
    assert workspace.take_calls() == []


def test_a_setting_of_another_method_gets_a_warning(workspace, capsys):
    workspace.check({"train.beta": 0.5})
    assert "train.beta has no effect on the method drift" in capsys.readouterr().err


def test_a_long_pair_is_dropped_whole_and_counted_and_never_cut(workspace):
    overrides = MDPO | {
        "pair.rule": "best_worst",
        "pair.rank_by": "return",
        "train.max_length": 100,
    }
    trained = workspace.run("train", overrides)
    long = {r["id"] for r in workspace.sql("SELECT trajectory_id AS id FROM turns WHERE turn = 3")}
    pairs = [(r["chosen_id"], r["rejected_id"]) for r in workspace.sql("FROM pairs", overrides)]
    lost = {name for pair in pairs if long & set(pair) for name in pair}
    dropped = {row["id"]: row["reason"] for row in trained.read("dropped").to_pylist()}
    assert dropped == {name: "too_long" if name in long else "other_side_too_long" for name in lost}
    counts = trained.manifest.counts
    assert 0 < counts["rows"] + counts["validation_rows"] == 2 * len(pairs) - len(lost) and lost


def test_threshold_labels_need_no_pairs_and_report_their_balance(workspace):
    overrides = MKTO | {"pair.labels": "threshold", "sample.per_task": 1, "train.batch_size": 1}
    overrides["sample.sampler.skill"] = 0.6
    trained = workspace.run("train", overrides)
    [warning] = workspace.run("pair", overrides).manifest.warnings
    desirable, undesirable = (trained.manifest.counts[k] for k in ("desirable", "undesirable"))
    assert f"{desirable} desirable to {undesirable} undesirable" in warning
    assert desirable + undesirable == trained.manifest.counts["steps"] == 15
    partners = workspace.sql("SELECT task_id, partner_id FROM labels", overrides)
    assert not any(row["partner_id"].startswith(row["task_id"]) for row in partners)


def test_stored_reference_values_are_the_policys_own_turn_by_turn(workspace):
    # This template drops earlier reasoning, so most turns need a sequence of their own.
    overrides = MDPO | {"policy.chat_template": trl_template("qwen3"), "sample.max_tokens": 16}
    overrides["sample.sampler.layout"] = "<think>hm</think>{}"
    stored = workspace.run("reference", overrides).read("reference_logprobs").to_pylist()
    sample = workspace.run("sample", overrides)
    turns = {one.trajectory_id: one.turns for group in stream_groups(sample) for one in group}
    assert max(len(token_sequences(turns[row["trajectory_id"]])) for row in stored) == 3
    model = tiny_model()
    for row in stored:
        ids, expected = [], []
        for turn in turns[row["trajectory_id"]]:
            ids = ids[: turn.context_kept] + turn.context_added + turn.token_ids
            expected.append(reference_logprobs(model, ids)[-len(turn.token_ids) :].sum().item())
        assert row["logprobs"] == pytest.approx(expected, abs=1e-3)


def test_reference_values_resume_and_are_reused_only_for_the_same_rows_and_rounding(
    workspace, scored_rows, monkeypatch
):
    monkeypatch.setattr(reference_stage, "_ROWS_PER_SHARD", 4)
    counting = training_model.reference_logprobs

    def fails_after_two_shards(model, rows, **how):
        if len(scored_rows) == 8:
            raise KeyboardInterrupt
        return counting(model, rows, **how)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(training_model, "reference_logprobs", fails_after_two_shards)
        workspace.run("reference", MDPO)
    assert workspace.states(MDPO)["reference"] == "partial"
    assert workspace.run("reference", MDPO).manifest.counts["rows"] == len(scored_rows) > 8

    rows = workspace.run("reference", MDPO | {"pair.per_task": 9}).manifest.counts["rows"]
    assert len(scored_rows) == rows
    workspace.run("reference", MDPO | {"pair.per_task": 9, "train.precision": "bfloat16"})
    assert len(scored_rows) == 2 * rows

    def with_another_mask(turns):
        [sequence] = token_sequences(turns)
        sequence.turn[5] = 1
        return [sequence]

    monkeypatch.setattr("driftline.store.rows.token_sequences", with_another_mask)
    again = workspace.run("reference", MDPO | {"train.max_length": 500}).manifest.counts["rows"]
    assert len(scored_rows) == 2 * rows + again


def test_sft_on_successes_leaves_out_failures_and_cut_off_turns(workspace):
    overrides = SFT | {"sample.max_tokens": 2, "tasks.validation": 0}  # two digits are cut off
    counts = workspace.run("train", overrides).manifest.counts
    [kept] = workspace.sql(
        """SELECT count(*) AS rows, sum(2 * n_turns)::INT AS trained_tokens FROM trajectories
        WHERE end_reason = 'solved' AND trajectory_id NOT IN
            (SELECT trajectory_id FROM turns WHERE stop_reason != 'stop')""",
        overrides,
    )
    assert kept.items() <= counts.items()
    assert counts["rows"] + counts["dropped_cut_off"] + counts["dropped_unsolved"] == 72


def demonstrated(count=20):
    def dialogue(row):
        texts = ["Ignored opening", "Maybe 1", "No <|im_end|>", row["answer"], "Trailing"]
        roles = ["user", "assistant"] * 3
        return [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]

    forms = [
        dialogue,
        lambda r: json.dumps(dialogue(r)),
        lambda r: str(dialogue(r)).replace("assistant", "Assistant"),
        lambda r: f"It is {r['answer']}",
        lambda r: None,
    ]
    return [row | {"solution": forms[i % 5](row)} for i, row in enumerate(sums(count))]


def test_sft_on_demonstrations_samples_nothing_and_trains_on_their_replies(workspace):
    workspace.write_tasks(demonstrated())
    overrides = SFT | SHOWN
    counts = workspace.run("train", overrides).manifest.counts
    assert workspace.take_calls() == []
    assert stages(workspace, overrides) == ["tasks", "sample", "train", "evaluate"]
    rows = workspace.sql("FROM trajectories JOIN tasks USING (task_id)", overrides)
    assert counts["rows"] + counts["validation_rows"] == len(rows) > 10
    assert {row["split"] for row in rows} == {"train", "validation"}
    assert all(row["n_turns"] == 2 or row["messages"][1]["content"][:5] == "It is" for row in rows)
    assert {row["n_turns"] for row in rows} == {1, 2}

    row = next(row for row in rows if row["n_turns"] == 2)
    shown = driftline.show(
        workspace.recipe, row["task_id"], overrides=overrides, store=workspace.store
    )
    assert [s.text for s in shown.spans if s.trained] == [
        "Maybe 1<|im_end|>",
        f"{row['answer']}<|im_end|>",
    ]
    assert row["prompt"] in shown.spans[0].text and "Ignored" not in str(shown)
    assert shown.spans[2].token_ids.count(tiny_chat().end_of_turn) == 1  # the other one is text


def test_dmpo_pairs_the_expert_with_a_greedy_rollout_that_failed(workspace):
    workspace.write_tasks(demonstrated())
    overrides = DMPO | SHOWN | {"pair.rule": "expert", "sample.per_task": 1}
    overrides |= {"sample.temperature": 0, "sample.sampler.skill": 0.2}
    trained = workspace.run("train", overrides)
    assert logged(trained, "loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    failed = workspace.sql(
        """SELECT task_id || '/expert' AS chosen_id, trajectory_id AS rejected_id FROM trajectories
        JOIN demonstrations USING (task_id) WHERE end_reason = 'max_turns' ORDER BY 1""",
        overrides,
    )
    assert workspace.sql("SELECT chosen_id, rejected_id FROM pairs ORDER BY 1", overrides) == failed
    shown = driftline.show(workspace.recipe, overrides=overrides, store=workspace.store)
    assert " in a pair with " in shown.note


@pytest.mark.parametrize(
    ("solution", "message"),
    [
        ([{"role": "assistant", "content": None}], "line 1: message 1 of the demonstration"),
        ([{"role": "assistant", "content": "1", "tool_calls": [{"name": "f"}]}], "in its message"),
        ([{"role": "assistant", "content": "1"}] * 2, "never two in a row"),
        ('[{"role": "assistant", "content": "cut sh', "in valid JSON"),
        ("", "No training task has a demonstration"),
    ],
)
def test_a_bad_demonstration_is_explained(workspace, solution, message):
    workspace.write_tasks([row | {"solution": solution} for row in sums(20)])
    with pytest.raises(BadInputError, match=message):
        workspace.run("train", SFT | SHOWN)


def write_warm_start(workspace, **changes):
    settings = yaml.safe_load(workspace.recipe.read_text())
    settings["train"] |= {"method": "sft"}
    for section, values in changes.items():
        settings[section] |= values
    (workspace.folder / "sft.yaml").write_text(yaml.safe_dump(settings))
    return MDPO | {"policy.model": "sft.yaml"}


def test_another_recipes_model_can_be_the_policy_and_is_trained_first(workspace):
    overrides = write_warm_start(workspace)
    assert set(workspace.states(overrides).values()) == {"missing"}
    assert workspace.check(overrides) and workspace.take_calls() == []
    trained = workspace.run("train", overrides | {"train.learning_rate": 1e-9})
    warm = workspace.run("train", SFT)
    assert trained.manifest.inputs["policy"]["key"] == warm.manifest.key
    assert logged(trained, "loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    heads = [AutoModelForCausalLM.from_pretrained(a.path).lm_head.weight for a in (trained, warm)]
    assert heads[0].allclose(heads[1], atol=1e-6)
    assert not heads[0].allclose(tiny_model().lm_head.weight, atol=1e-3)


def test_tasks_that_a_check_has_just_read_are_not_called_done_already(workspace, capsys):
    workspace.run("sample", write_warm_start(workspace, tasks={"holdout": 0.3}))
    said = capsys.readouterr().err
    assert said.count("tasks: ") == 2 and "already done" not in said


def test_a_warm_start_that_trains_on_the_holdout_gets_a_warning(workspace, capsys):
    workspace.check(write_warm_start(workspace, tasks={"holdout": 0}))
    assert "trains on 2 of the held-out prompts" in capsys.readouterr().err


def test_recipes_that_start_from_each_other_are_refused(workspace):
    with pytest.raises(BadInputError, match="leads back to itself"):
        workspace.check(write_warm_start(workspace, policy={"model": "r.yaml"}))


def test_a_warm_starts_policy_settings_hold_and_the_recipes_own_are_checked(workspace):
    overrides = write_warm_start(workspace, policy={"template_args": {"a": 1}, "max_context": 300})
    with pytest.raises(BadInputError, match="has only 512 positions"):
        workspace.check(overrides | {"policy.max_context": 9999})
    policy = workspace.run("sample", overrides | {"policy.max_context": 400}).manifest.spec[
        "policy"
    ]
    assert (policy["template_args"], policy["max_context"]) == ({"a": 1}, 400)


def test_a_run_of_one_step_is_not_spent_on_warming_up(workspace):
    trained = workspace.run("train", MDPO | {"train.batch_size": 999})
    assert logged(trained, "learning_rate") == {1: 0.01}


def test_experts_that_the_scorer_cannot_read_get_a_warning(workspace):
    workspace.write_tasks([row | {"solution": "It is obvious"} for row in sums(20)])
    manifest = workspace.run("pair", SHOWN | {"pair.rule": "expert"}).manifest
    assert manifest.counts["pairs_against_the_expert"] == manifest.counts["pairs"]
    assert "The expert is the rejected side" in manifest.warnings[0]


def test_a_duplicate_row_can_supply_a_demonstration(workspace):
    workspace.write_tasks([row | {"solution": text} for text in ("", "Five") for row in sums(20)])
    assert workspace.run("tasks", SHOWN).manifest.counts["demonstrations"] == 18


def test_reference_values_of_another_machines_precision_are_not_trained_on(workspace, monkeypatch):
    overrides = MDPO | {"train.precision": "auto"}
    bf16 = workspace.run("reference", overrides).manifest.details["bf16"]
    monkeypatch.setattr(loading, "has_bf16_gpu", lambda hardware=None: not bf16)
    with pytest.raises(BadInputError, match="Name the precision"):
        workspace.run("train", overrides)


def test_check_warns_of_a_typo_under_another_method(workspace, capsys):
    overrides = {"methods.dmpo.trian.epochs": 1}
    driftline.check(workspace.recipe, overrides=overrides, store=workspace.store)
    assert "dmpo, the recipe would be refused. r.yaml: trian" in capsys.readouterr().err
