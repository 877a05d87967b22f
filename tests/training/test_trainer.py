"""The gradient that a real optimiser step receives from DRIFT."""

import random
from statistics import mean
from types import SimpleNamespace

import polars as pl
import pytest
import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from driftline.core.hashing import uniform_from
from driftline.core.records import Piece, token_sequences, turn_alone
from driftline.methods.datasets.weighted import WeightedTrajectories, last_turns
from driftline.methods.drift import Drift
from driftline.recipe.training import TrainSection
from driftline.training.examples import Examples, as_row
from support.models import EOS, gradient, reference_logprobs, save_tiny, tiny_model, tiny_tokenizer
from support.training import (
    BOTH_FORWARDS,
    EXACT,
    PROMPT,
    assert_same_step,
    first_step,
    trainer_for,
    trajectory,
)


def weighted_examples(method, dialogues, weights):
    """Through DRIFT's data set, from rows that are in memory and not in a store."""
    turns = {str(i): trajectory(str(i), *replies).turns for i, replies in enumerate(dialogues)}
    table = pl.DataFrame({"trajectory_id": list(turns), "n_turns": map(len, turns.values())})
    records = last_turns(table).with_columns(
        weight=pl.Series(map(float, weights)), split=pl.lit("train")
    )
    rows = {
        Piece(name, turn): as_row(token_sequences(turn_alone(turns[name], turn)))
        for name, turn in last_turns(table).iter_rows()
    }
    data = WeightedTrajectories(method, SimpleNamespace(seed=0))
    return list(data.examples(records.to_dicts(), rows, Examples(method.share, None)))


def thinned_weight(name, weight, threshold):
    return Drift(thinning=threshold).reweigh(weight, uniform_from("thin", 0, name))


@pytest.fixture
def make_trainer(model_folder, tmp_path_factory):
    def make(dialogues, weights, group_size=100, model=model_folder, **settings):
        spec = TrainSection(**{"thinning": 0} | EXACT | settings)
        rows = weighted_examples(spec.method, dialogues, weights)
        groups = [rows[i : i + group_size] for i in range(0, len(rows), group_size)]
        return trainer_for(spec, model, groups, tmp_path_factory.mktemp("fit"))

    return make


def by_hand(dialogues, weights, denominator):
    model, loss = tiny_model(), 0
    for replies, weight in zip(dialogues, weights, strict=True):
        ids = PROMPT + [token for reply in replies[:-1] for token in (*reply, 30, 31, 32)]
        loss -= (
            weight * reference_logprobs(model, ids + replies[-1])[len(ids) :].mean() / denominator
        )
    loss.backward()
    return loss.item(), gradient(model)


def random_replies(*lengths):
    draw = random.Random(0)
    return [[[*draw.choices(range(250), k=length - 1), EOS]] for length in lengths]


def test_the_targets_are_the_reply_and_its_stop_token():
    [example] = weighted_examples(Drift(), [[[7, EOS], [20, 21, EOS]]], [1])
    [row] = example["rows"]
    assert row["ids"] == [[10, 11, 7, EOS, 30, 31, 32, 20, 21, EOS]]
    assert row["turn"] == [[0, 0, 0, 0, 0, 0, 0, 1, 1, 1]]


@BOTH_FORWARDS
def test_only_last_turns_and_their_real_stop_tokens_carry_loss(make_trainer, forward):
    dialogues = [[[7, EOS]], [[7, 20, 21, EOS]], [[6, EOS], [7, EOS]], [[6, EOS], [8, 9]]]
    weights = [1.5, 0.5, 1.0, 1.0]
    step = first_step(make_trainer(dialogues, weights, forward=forward))
    assert_same_step(step, by_hand(dialogues, weights, 4))


@BOTH_FORWARDS
@pytest.mark.parametrize("self_normalised", [False, True])
def test_the_gradient_does_not_depend_on_the_micro_batch_split(
    make_trainer, forward, self_normalised
):
    dialogues, weights = random_replies(2, 3, 40, 90), [0.1, 0.4, 1, 3.5]
    expected = by_hand(dialogues, weights, 5 if self_normalised else 4)
    splits = set()
    for budget in (1, 100, 1000):
        settings = {"micro_batch_tokens": budget, "self_normalised": self_normalised}
        trainer = make_trainer(dialogues, weights, forward=forward, **settings)
        splits.add(len(trainer.data_collator(list(trainer.train_dataset))["step"].micro_batches))
        assert_same_step(first_step(trainer), expected)
    assert len(splits) == 3


@BOTH_FORWARDS
def test_a_row_of_weight_zero_adds_no_gradient(make_trainer, forward):
    dialogues = random_replies(3, 4)
    first, second = (
        first_step(make_trainer(dialogues, w, forward=forward)) for w in ([1, 0], [0, 1])
    )
    assert_same_step(first, by_hand(dialogues[:1], [1], 2))
    assert not torch.allclose(first[1], second[1], atol=1e-3)


def test_plain_rows_match_stock_sft_trainer(make_trainer, tmp_path):
    dialogues = random_replies(6, 6, 6, 6)
    rows = [{"input_ids": PROMPT + r[0], "labels": [-100, -100, *r[0]]} for r in dialogues]
    arguments = SFTConfig(
        str(tmp_path),
        per_device_train_batch_size=4,
        max_steps=1,
        max_grad_norm=0,
        bf16=False,
        use_cpu=True,
        report_to="none",
    )
    stock = SFTTrainer(
        tiny_model(),
        arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=tiny_tokenizer(),
    )
    expected = first_step(stock)
    assert_same_step(first_step(make_trainer(dialogues, [1] * 4)), expected)


def test_gradient_checkpointing_recomputes_and_changes_nothing(make_trainer):
    dialogues, weights = random_replies(3, 9), [0.5, 1.5]
    trainer = make_trainer(dialogues, weights, gradient_checkpointing=True)
    passes = []
    trainer.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: passes.append(1))
    assert_same_step(first_step(trainer), by_hand(dialogues, weights, 2))
    assert len(passes) == 3  # forwards, again for the backward pass, and for the validation loss


def test_dropout_is_off(make_trainer, tmp_path):
    dialogues, weights = random_replies(3, 9), [0.5, 1.5]
    trainer = make_trainer(dialogues, weights, model=save_tiny(tmp_path, attention_dropout=0.5))
    assert_same_step(first_step(trainer), by_hand(dialogues, weights, 2))


def test_bfloat16_is_near_float32_and_keeps_float32_weights(make_trainer):
    dialogues, weights = random_replies(3, 9), [0.5, 1.5]
    trainer = make_trainer(dialogues, weights, precision="bfloat16")
    (loss, ours), (exact_loss, exact) = first_step(trainer), by_hand(dialogues, weights, 2)
    assert 1e-6 < abs(loss - exact_loss) < 0.05
    assert torch.cosine_similarity(ours, exact, dim=0) > 0.99
    assert trainer.model.dtype == torch.float32


def test_thinned_rows_still_count_in_the_denominator(make_trainer):
    dialogues, weights = random_replies(*[3] * 12), [0.2] * 11 + [9.8]
    thinned = [thinned_weight(str(i), weight, 0.5) for i, weight in enumerate(weights)]
    assert set(thinned) == {0, 0.5, 9.8}
    step = first_step(make_trainer(dialogues, weights, thinning=0.5))
    assert_same_step(step, by_hand(dialogues, thinned, 12))


def test_thinning_keeps_the_expected_weight():
    kept = [thinned_weight(str(row), 0.02, 0.1) for row in range(20_000)]
    assert mean(kept) == pytest.approx(0.02, rel=0.05)


def test_validation_loss_is_that_of_the_whole_set(make_trainer):
    dialogues, weights = random_replies(2, 3, 4, 5, 6), [0.1, 1.9, 1, 1, 3]
    trainer = make_trainer(dialogues, weights, group_size=2)  # batches of four rows and of one
    assert trainer.evaluate()["eval_loss"] == pytest.approx(
        by_hand(dialogues, weights, 5)[0], rel=1e-5
    )
