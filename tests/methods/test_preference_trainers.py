"""The gradient that a real optimiser step receives from each method but DRIFT."""

import math

import pytest
import torch
from datasets import Dataset
from torch.nn.functional import logsigmoid
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer

from driftline.core.records import mismatched_sequences, token_sequences
from driftline.methods.sft import Sft
from driftline.recipe.training import TrainSection
from driftline.training.examples import Example, as_row
from driftline.training.model import RowModel
from driftline.training.model import reference_logprobs as stored_logprobs
from driftline.training.settings import TrainSpec
from support.models import (
    EOS,
    gradient,
    reference_logprobs,
    save_tiny,
    tiny_model,
    tiny_tokenizer,
)
from support.training import (
    BOTH_FORWARDS,
    EXACT,
    assert_same_step,
    example_of,
    first_step,
    policy_in,
    row_of,
    trainer_for,
    trajectory,
)

OTHER = {"initializer_range": 0.25}
"""Makes the reference differ from the policy, or every log-ratio would be 0."""
STOCK = {"max_steps": 1, "max_grad_norm": 0, "bf16": False, "use_cpu": True, "report_to": "none"}
PAIRS = [
    (trajectory("a", [6, EOS], [5, EOS]), trajectory("b", [6, EOS], [7, 8, EOS], [9, 9])),
    (
        trajectory("c", [1, 2, 3, EOS], prompt=[40, 41, 42]),
        trajectory("d", [4], prompt=[40, 41, 42]),
    ),
    (
        trajectory("e", [6, 7, EOS], [5, EOS], [4, EOS], forgetful=True),
        trajectory("f", [6, EOS], [3, EOS], forgetful=True),
    ),
]


@pytest.fixture(scope="module")
def row(tmp_path_factory):
    """Makes a row with its reference values, as the reference stage computes them."""
    folder = save_tiny(tmp_path_factory.mktemp("reference"), **OTHER)
    reference = RowModel.load(policy_in(folder), TrainSpec(**EXACT))

    def make(own, partner=None, **how):
        sequences = (
            mismatched_sequences(own.turns, partner.turns)
            if partner
            else token_sequences(own.turns)
        )
        return as_row(sequences, *stored_logprobs(reference, [as_row(sequences)], **how))

    return make


@pytest.fixture
def trainer(model_folder, tmp_path_factory):
    def make(examples, **settings):
        spec = TrainSection(**EXACT | {"epochs": 1} | settings)
        return trainer_for(spec, model_folder, [examples], tmp_path_factory.mktemp("fit"))

    return make


def paired(row, pairs):
    return [Example(rows=[row(a), row(b)], share=1, desirable=True) for a, b in pairs]


def labelled(row, dialogues, labels, partners):
    return [
        Example(rows=[row(own)], share=1, desirable=label, mismatched=row(own, partner))
        for own, label, partner in zip(dialogues, labels, partners, strict=True)
    ]


def by_token(model, dialogue, prompt=None):
    """Each reply's log-probabilities, from a plain pass over the very context it was sampled in."""
    replies, ids = [], []
    for turn in dialogue.turns:
        ids = ids[: turn.context_kept] + turn.context_added + turn.token_ids
        shown = prompt + ids[len(dialogue.turns[0].context_added) :] if prompt else ids
        replies.append(reference_logprobs(model, shown)[-len(turn.token_ids) :])
    return replies


def by_turn(model, dialogue, prompt=None):
    return torch.stack([reply.sum() for reply in by_token(model, dialogue, prompt)])


def log_ratios(model, dialogue, prompt=None):
    return (
        by_turn(model, dialogue, prompt) - by_turn(tiny_model(**OTHER), dialogue, prompt).detach()
    )


def tokens(dialogue):
    return sum(len(turn.token_ids) for turn in dialogue.turns)


def step_of(model, loss):
    loss.backward()
    return loss.item(), gradient(model)


@BOTH_FORWARDS
@pytest.mark.parametrize("budget", [1, 1000])
def test_mdpo_scores_every_reply_in_its_own_context_and_no_feedback(trainer, row, forward, budget):
    model = tiny_model()
    losses = [
        -logsigmoid(0.3 * (log_ratios(model, chosen).sum() - log_ratios(model, rejected).sum()))
        - 0.5 * by_turn(model, chosen).sum() / tokens(chosen)
        for chosen, rejected in PAIRS
    ]
    settings = {"beta": 0.3, "nll_coef": 0.5, "forward": forward, "micro_batch_tokens": budget}
    ours = trainer(paired(row, PAIRS), method="mdpo", **settings)
    assert_same_step(first_step(ours), step_of(model, sum(losses) / 3))


@BOTH_FORWARDS
def test_dmpo_discounts_each_side_by_its_own_number_of_turns(trainer, row, forward):
    model = tiny_model()
    weights = {1: [1], 2: [1, 1 / 3], 3: [1, 3 / 7, 1 / 7]}  # at gamma 0.5

    def reward(dialogue):
        return (
            0.1 * log_ratios(model, dialogue) @ torch.tensor(weights[len(dialogue.turns)]).float()
        )

    loss = sum(-logsigmoid(reward(chosen) - reward(rejected)) for chosen, rejected in PAIRS) / 3
    ours = trainer(paired(row, PAIRS), method="dmpo", gamma=0.5, forward=forward)
    assert_same_step(first_step(ours), step_of(model, loss))


@BOTH_FORWARDS
@pytest.mark.parametrize("budget", [1, 1000])
def test_mkto_takes_one_baseline_from_the_whole_step(trainer, row, forward, budget):
    dialogues = [dialogue for pair in PAIRS for dialogue in pair]
    labels, partners = [True, False] * 3, dialogues[2:] + dialogues[:2]
    model = tiny_model()
    mismatched = [
        log_ratios(model, partner, prompt=own.turns[0].context_added).sum().item()
        for own, partner in zip(dialogues, partners, strict=True)
    ]
    baseline = sum(mismatched) / 6
    assert baseline > 0.1 and min(mismatched) < 0  # so clamping any smaller part would show
    advantages = [0.1 * (log_ratios(model, dialogue).sum() - baseline) for dialogue in dialogues]
    loss = sum(1.5 * (1 - a.sigmoid()) for a in advantages[0::2])
    loss += sum(0.5 * (1 - (-a).sigmoid()) for a in advantages[1::2])
    settings = {"desirable_weight": 1.5, "undesirable_weight": 0.5, "micro_batch_tokens": budget}
    examples = labelled(row, dialogues, labels, partners)
    ours = trainer(examples, method="mkto", forward=forward, **settings)
    assert_same_step(first_step(ours), step_of(model, loss / 6))
    assert ours.state.log_history[0]["kl"] == pytest.approx(baseline, rel=1e-4)


@BOTH_FORWARDS
@pytest.mark.parametrize("budget", [1, 1000])
def test_sft_is_one_token_mean_over_all_turns_of_the_step(trainer, forward, budget):
    dialogues, model = [dialogue for pair in PAIRS for dialogue in pair], tiny_model()
    loss = -sum(by_turn(model, d).sum() for d in dialogues) / sum(map(tokens, dialogues))
    examples = [example_of(Sft(), row_of(dialogue)) for dialogue in dialogues]
    ours = trainer(examples, method="sft", forward=forward, micro_batch_tokens=budget)
    assert_same_step(first_step(ours), step_of(model, loss))


@pytest.mark.parametrize("budget", [1, 1000])
def test_simpo_and_ipo_divide_each_side_by_the_tokens_of_all_its_turns(trainer, row, budget):
    def gap(values, chosen, rejected):
        return values(model, chosen).sum() / tokens(chosen) - values(
            model, rejected
        ).sum() / tokens(rejected)

    for method, loss in {
        "simpo": lambda pair: -logsigmoid(2 * gap(by_turn, *pair) - 1),
        "ipo": lambda pair: (gap(log_ratios, *pair) - 1 / 4) ** 2,
    }.items():
        model = tiny_model()
        ours = trainer(paired(row, PAIRS), method=method, beta=2, micro_batch_tokens=budget)
        assert_same_step(first_step(ours), step_of(model, sum(map(loss, PAIRS)) / 3))


@pytest.mark.parametrize("budget", [1, 1000])
def test_oapl_and_nft_set_each_token_against_its_own_reference(trainer, row, budget):
    dialogues, rewards = [dialogue for pair in PAIRS for dialogue in pair], [1.0, 0.0] * 3
    examples = [
        Example(rows=[row(one, by_token=True)], share=1, reward=r, desirable=r > 0, baseline=0.25)
        for one, r in zip(dialogues, rewards, strict=True)
    ]

    def nft(ratios, reward):
        if reward:
            return -0.75 * ratios.sum()
        negative = (1 - 0.25 * ratios.exp()) / 0.75
        floored = negative.detach().clamp(min=1)
        return -0.75 * (floored.log() + (negative - negative.detach()) / floored).sum()

    for method, loss in {"oapl": lambda d, r: (0.1 * d.sum() - r + 0.25) ** 2, "nft": nft}.items():
        model, reference = tiny_model(), tiny_model(**OTHER)
        ratios = [
            torch.cat(by_token(model, d)) - torch.cat(by_token(reference, d)).detach()
            for d in dialogues
        ]
        ours = trainer(examples, method=method, beta=0.1, micro_batch_tokens=budget)
        assert_same_step(first_step(ours), step_of(model, sum(map(loss, ratios, rewards)) / 6))


def test_equal_sides_give_no_margin_whatever_the_prompt(trainer, row):
    dialogue = trajectory("a", [6, EOS], [5, EOS], prompt=list(range(20)))
    ours = trainer(paired(row, [(dialogue, dialogue)]), method="mdpo")
    assert first_step(ours)[0] == pytest.approx(math.log(2))
    log = ours.state.log_history[0]
    assert log["rewards/margins"] == 0 and abs(log["rewards/chosen"]) > 0.01


def test_a_tools_output_is_attended_to_and_is_not_scored(row):
    twelve, other = (row(trajectory("a", [6, EOS], [5, EOS], feedback=f)) for f in ([1, 2], [9, 9]))
    assert twelve["turn"] == other["turn"] == [[0, 0, 1, 1, 0, 0, 2, 2]]
    assert twelve["reference"][0] == other["reference"][0]
    assert abs(twelve["reference"][1] - other["reference"][1]) > 0.01


def test_a_mismatched_row_takes_its_partners_mask_along():
    own, partner = (
        trajectory("a", [1], prompt=[7, 8, 9]),
        trajectory("b", [2, 3], [4], feedback=[5]),
    )
    [sequence] = mismatched_sequences(own.turns, partner.turns)
    assert (sequence.ids, sequence.turn) == ([7, 8, 9, 2, 3, 5, 4], [0, 0, 0, 1, 1, 0, 2])


TEXTS = [("2+3=", "5", "six"), ("One more: 1+1=", "two, surely", "3"), ("7-7=", "0", "00")]


def written(prompt, reply):
    encode = tiny_tokenizer().encode  # it adds a BOS unless told not to
    return trajectory("", [*encode(reply, add_special_tokens=False), EOS], prompt=encode(prompt))


def same_logs(ours, stock, *metrics):
    ours, stock = ours.state.log_history[0], stock.state.log_history[0]
    return {m: ours[m] for m in metrics} == pytest.approx({m: stock[m] for m in metrics}, abs=1e-4)


REPORTED = (
    "rewards/chosen",
    "rewards/rejected",
    "rewards/margins",
    "logps/chosen",
    "logps/rejected",
)


@pytest.mark.parametrize("method", ["mdpo", "dmpo", "ipo"])
def test_one_turn_pairs_match_stock_dpo_trainer(trainer, row, tmp_path, method):
    rows = [dict(zip(("prompt", "chosen", "rejected"), texts, strict=True)) for texts in TEXTS]
    loss = "ipo" if method == "ipo" else "sigmoid"
    stock = DPOTrainer(
        tiny_model(),
        tiny_model(**OTHER),
        DPOConfig(str(tmp_path), per_device_train_batch_size=3, loss_type=loss, **STOCK),
        train_dataset=Dataset.from_list(rows),
        processing_class=tiny_tokenizer(),
    )
    pairs = [(written(prompt, a), written(prompt, b)) for prompt, a, b in TEXTS]
    ours = trainer(paired(row, pairs), method=method)
    assert_same_step(first_step(ours), first_step(stock))
    assert same_logs(ours, stock, *REPORTED, "rewards/accuracies")


def test_one_turn_labels_match_stock_kto_trainer_given_its_mismatched_rows(trainer, row, tmp_path):
    rows = [
        {"prompt": prompt, "completion": reply, "label": reply == chosen}
        for prompt, chosen, rejected in TEXTS
        for reply in (chosen, rejected)
    ]
    weights = {"desirable_weight": 1.5, "undesirable_weight": 0.5}
    stock = KTOTrainer(
        tiny_model(),
        tiny_model(**OTHER),
        KTOConfig(str(tmp_path), per_device_train_batch_size=6, **weights, **STOCK),
        train_dataset=Dataset.from_list(rows),
        processing_class=tiny_tokenizer(),
    )
    prepared = list(stock.train_dataset)
    dialogues = [
        trajectory("", one["completion_ids"], prompt=one["prompt_ids"]) for one in prepared
    ]
    partners = [trajectory("", one["KL_completion_ids"]) for one in prepared]
    examples = labelled(row, dialogues, [one["label"] for one in prepared], partners)
    ours = trainer(examples, method="mkto", **weights)
    assert_same_step(first_step(ours), first_step(stock))
    assert same_logs(ours, stock, *REPORTED, "kl")
    assert stock.state.log_history[0]["kl"] > 0
