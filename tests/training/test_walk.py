"""A tree that is larger than a micro-batch, against plain passes over each row."""

import gc
import random
import weakref
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from driftline.training.examples import TokenRow
from driftline.training.model import RowModel, reference_logprobs
from driftline.training.walk import plan_walk, split_tree
from support import models
from support.models import LAYER_KINDS, gradient, tiny_model


def agent_rows():
    """Two tasks that share a system prompt. The first's rollouts branch twice, or stop early."""
    ids = partial(random.Random(0).choices, range(256))
    system = ids(k=20)
    prompt, other = system + ids(k=30), system + ids(k=25)
    first, second = prompt + ids(k=9), prompt + ids(k=11)
    sequences = [first + ids(k=8), first + ids(k=5), first, second + ids(k=7), second + ids(k=2)]
    sequences += [other + ids(k=6), other + ids(k=4), ids(k=12)]
    turns = ([0] * 10 + [1] * (len(one) - 10) for one in sequences)
    return [
        TokenRow(ids=[s], turn=[t], reference=[]) for s, t in zip(sequences, turns, strict=True)
    ]


def nodes_of(sequences):
    return len({tuple(ids[:n]) for ids in sequences for n in range(1, len(ids))})


def walked(row_model, rows):
    """The backward pass of a loss that is not linear in a row's log-probabilities."""
    branches = row_model.split([[row] for row in rows])
    for branch, trunk in row_model.walk(branches):
        logprobs, _ = row_model.tokens([rows[i] for i in branch.units], trunk)
        (logprobs.sum(1) / 100).square().sum().backward()
    return branches


@pytest.mark.parametrize(
    ("architecture", "recompute"),
    [(kind, False) for kind in ("llama", "gpt2", *LAYER_KINDS)]
    + [(kind, True) for kind in ("sinks", "delta_rule")],
)
def test_a_walk_gives_the_values_and_the_gradient_of_plain_passes(architecture, recompute):
    ours, rows = RowModel.of(tiny_model(architecture), False, budget=16), agent_rows()
    plain = tiny_model(architecture)
    if recompute:
        model = ours.model.train()  # transformers renamed the method
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    branches = walked(ours, rows)
    assert max(branch.held_trunks + len(branch.new_trunks) for branch in branches) == 3
    expected = [models.reference_logprobs(plain, row["ids"][0])[10:].sum() for row in rows]
    (torch.stack(expected) / 100).square().sum().backward()
    assert_close(gradient(ours.model), gradient(plain), atol=1e-4, rtol=1e-3)
    assert_close(torch.tensor(reference_logprobs(ours, rows))[:, 0], torch.stack(expected))


def test_each_prefix_is_computed_once_and_a_finished_trunk_is_freed():
    ours, rows = RowModel.of(tiny_model(), False, budget=7), agent_rows()
    passes, held = [], []

    def watch(_, inputs, __):
        passes.append((weakref.ref(inputs[0]), inputs[0].shape[1]))
        held.append(sum(length for alive, length in passes if alive() is not None))

    ours.model.model.layers[0].mlp.register_forward_hook(watch)
    gc.disable()  # activations must not wait for the collector
    try:
        branches = walked(ours, rows)
    finally:
        gc.enable()
    sequences = [row["ids"][0] for row in rows]
    computed = sum(length for _, length in passes)
    assert computed == sum(branch.tokens for branch in branches)
    assert computed <= nodes_of(sequences) + 2 * len(rows)  # a row keeps its last two tokens
    assert max(held) == max(map(len, sequences)) - 1


@pytest.mark.parametrize("seed", range(30))
def test_every_trunk_is_a_prefix_of_the_rows_that_stand_on_it(seed):
    draw = random.Random(seed)
    sequence = lambda: draw.choices(range(2), [5, 1], k=draw.randint(2, 30))  # noqa: E731
    units = [[sequence() for _ in range(draw.randint(1, 2))] for _ in range(25)]
    budget, pass_cost = draw.randint(1, 60), draw.randint(0, 4)
    parts, stack, seen = list(split_tree(units, budget, pass_cost)), [], []
    for branch, (_, size) in zip(plan_walk(units, parts, pass_cost), parts, strict=True):
        held = stack[: branch.held_trunks]
        stack = held + list(branch.new_trunks)
        sequences = [ids for number in branch.units for ids in units[number]]
        assert all(ids[:-2][: len(trunk)] == trunk for ids in sequences for trunk in stack)
        assert size == nodes_of(sequences) <= max(budget, nodes_of(units[branch.units[0]]))
        assert branch.tokens == size - max(map(len, held), default=0)
        seen += branch.units
    assert sorted(seen) == list(range(25))


def test_a_task_that_fits_a_micro_batch_is_not_cut_in_two():
    tasks = [[[[task] * 100 + [reply] * 10] for reply in range(10, 14)] for task in range(4)]
    parts = split_tree([unit for task in tasks for unit in task], budget=400, pass_cost=8)
    assert [len(numbers) for numbers, _ in parts] == [8, 8]


def test_rotary_embeddings_that_go_by_length_get_no_trunk():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    ours = RowModel.of(tiny_model(rope_parameters=rope), False, budget=16)
    assert not any(branch.new_trunks for branch in ours.split([[row] for row in agent_rows()]))
