"""The prefix tree and padded rows against the model's own forward pass."""

import random

import pytest
import torch
from torch.nn.attention.flex_attention import create_mask
from torch.testing import assert_close

from driftline.records import replay
from driftline.training import forward as forward_module
from driftline.training.forward import (
    FlexTreeForward,
    PaddedForward,
    TreeForward,
    choose_forward,
    pad,
)
from driftline.training.tree import PrefixTree
from support.models import gradient, reference_logprobs, tiny_chat, tiny_model, trl_template
from support.scripted import Replies, play

CPU = torch.device("cpu")
TREE = TreeForward(1024)


def dialogue_rows(template):
    """A row for every turn of several rollouts, one of them repeated, on one prompt."""
    chat = tiny_chat(trl_template(template))
    scripts = [
        ["<think>a</think>6", "<think>bb</think>7", "5"],
        ["<think>a</think>6", "5"],
        ["5"],
        ["5"],
    ]
    trajectories = [play(chat, Replies(chat, *script)) for script in scripts]
    return [replay(t.turns[:end]) for t in trajectories for end in range(1, len(t.turns) + 1)]


def assert_agrees_with_plain(forward, model, rows, plain_model=None, tolerance=1e-4):
    plain_model = plain_model or model
    scored = pad([row.turn for row in rows], -1, model.device) > 0
    scale = torch.rand(scored.shape, generator=torch.manual_seed(0)).to(model.device)
    ours = forward.logprobs(model, [row.ids for row in rows], scored)
    (ours * scale).sum().backward()
    our_gradient = gradient(model)
    plain = [reference_logprobs(plain_model, row.ids) for row in rows]
    plain = torch.nn.utils.rnn.pad_sequence(plain, batch_first=True) * scored
    (plain * scale).sum().backward()
    assert_close(ours, plain, atol=tolerance, rtol=0)
    assert_close(our_gradient, gradient(plain_model), atol=10 * tolerance, rtol=tolerance)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"], ids=["appends", "drops_reasoning"])
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "gpt2"])
def test_tree_and_plain_forwards_agree(architecture, template):
    model = tiny_model(architecture)
    forward = choose_forward(model)
    assert forward.name == "tree"
    assert_agrees_with_plain(forward, model, dialogue_rows(template))


def test_the_tree_holds_under_eager_attention():
    model = tiny_model()
    model.set_attn_implementation("eager")
    assert_agrees_with_plain(TREE, model, dialogue_rows("qwen3"))


def test_a_chunked_head_changes_nothing(monkeypatch):
    monkeypatch.setattr(forward_module, "_LOGITS_PER_CHUNK", 3 * 264)
    assert_agrees_with_plain(TREE, tiny_model(), dialogue_rows("qwen3"))


@pytest.mark.parametrize(
    ("architecture", "reason"),
    [
        ("llama", None),
        ("sliding", "sliding-window"),
        ("alibi", "position ids"),
        ("recurrent", "layers"),
        ("scaled_logits", "differ from plain"),
    ],
)
def test_models_that_cannot_be_packed_fall_back_with_one_line(architecture, reason, capsys):
    model = tiny_model(architecture)
    forward = choose_forward(model) if reason else PaddedForward()
    lines = [line for line in capsys.readouterr().err.splitlines() if "padded rows" in line]
    assert forward.name == "padded"
    assert [reason in line for line in lines] == ([True] if reason else [])
    assert_agrees_with_plain(forward, model, dialogue_rows("qwen3"))


def test_the_tree_would_be_wrong_for_a_sliding_window():
    with pytest.raises(AssertionError, match="not close"):
        assert_agrees_with_plain(TREE, tiny_model("sliding"), dialogue_rows("qwen3"))


@pytest.mark.parametrize("forward", [TREE, PaddedForward()], ids=["tree", "padded"])
class TestRowsInOneBatch:
    def test_do_not_attend_to_each_other(self, forward):
        model, second = tiny_model(), [9, 8, 7, 6]
        scored = torch.tensor([[0, 1, 1, 1]] * 2).bool()
        before = forward.logprobs(model, [[1, 2, 3, 4], second], scored)
        after = forward.logprobs(model, [[1, 5, 3, 4], second], scored)
        assert_close(before[1], after[1])
        assert_close(after[1], reference_logprobs(model, second))
        assert not torch.allclose(before[0], after[0])

    def test_attend_to_feedback_that_carries_no_loss(self, forward):
        scored = torch.tensor([[0, 1, 0, 0, 1]] * 2).bool()
        logprobs = forward.logprobs(tiny_model(), [[1, 2, 12, 3, 4], [1, 2, 99, 3, 4]], scored)
        assert torch.equal(logprobs != 0, scored)
        assert abs(logprobs[0, 4] - logprobs[1, 4]) > 1e-3


@pytest.mark.parametrize("seed", range(20))
def test_a_tree_has_one_node_for_each_distinct_prefix(seed):
    draw = random.Random(seed)
    sequences = [draw.choices(range(2), k=draw.randint(1, 7)) for _ in range(8)]
    tree = PrefixTree.build(sequences, CPU)
    assert len(tree.ids) == len({tuple(s[:n]) for s in sequences for n in range(1, len(s) + 1)})
    nodes = torch.arange(len(tree.ids))
    for sequence, path in zip(sequences, tree.paths, strict=True):
        for depth, node in enumerate(path[: len(sequence)]):
            assert tree.ids[tree.sees(node, nodes)].tolist() == sequence[: depth + 1]
            assert tree.depths[node] == depth


@pytest.mark.parametrize("budget", [1, 12, 1000])
def test_micro_batches_hold_every_row_once_within_the_budget(budget):
    draw = random.Random(0)
    sequences = [draw.choices(range(2), k=draw.randint(2, 9)) for _ in range(30)]
    batches = list(TREE.split([[ids] for ids in sequences], budget))
    assert sorted(row for rows, _ in batches for row in rows) == list(range(30))
    for rows, tokens in batches:
        inputs = [sequences[row][:-1] for row in rows]
        assert tokens == len(PrefixTree.build(inputs, CPU).ids)
        assert tokens <= max(budget, *map(len, inputs))


@pytest.mark.parametrize("forward", [TREE, PaddedForward()], ids=["tree", "padded"])
def test_sequences_that_belong_together_share_a_micro_batch_and_its_cost_is_known(forward):
    draw = random.Random(0)
    units = [[draw.choices(range(2), k=draw.randint(2, 9)) for _ in range(3)] for _ in range(20)]
    batches = list(forward.split(units, 40))
    assert sorted(number for numbers, _ in batches for number in numbers) == list(range(20))
    assert 1 < len(batches) < 20
    for numbers, tokens in batches:
        held = [ids for number in numbers for ids in units[number]]
        nodes = len(PrefixTree.build([ids[:-1] for ids in held], CPU).ids)
        assert tokens == (nodes if forward is TREE else len(held) * max(map(len, held))) <= 40


def test_the_flex_mask_is_the_dense_mask_and_its_filler_is_unseen():
    sequences = [row.ids for row in dialogue_rows("qwen3")]
    flex = FlexTreeForward(1024)
    dense, padded = PrefixTree.build(sequences, CPU), flex._tree(sequences, CPU)
    size, real = len(padded.ids), len(dense.ids)
    mask = create_mask(flex._mask(padded, torch.float32).mask_mod, 1, 1, size, size, CPU)[0, 0]
    expected = torch.block_diag(TREE._mask(dense, torch.float32)[0, 0] == 0, torch.eye(size - real))
    assert size > real
    assert torch.equal(mask, expected.bool())


@pytest.mark.slow
@torch.no_grad()
def test_flex_attention_gives_the_dense_masks_logprobs():
    """Forwards only: the CPU kernel, which takes a while to compile, has no backward pass."""
    model, rows = tiny_model(head_dim=64), dialogue_rows("qwen3")
    batch = [row.ids for row in rows], pad([row.turn for row in rows], -1, CPU) > 0
    dense = TREE.logprobs(model, *batch)
    model.set_attn_implementation("flex_attention")
    assert_close(FlexTreeForward(1024).logprobs(model, *batch), dense, atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="FlexAttention trains only on a GPU")
def test_flex_attention_and_plain_forwards_agree():
    model, plain = (tiny_model(head_dim=64).cuda() for _ in range(2))
    forward = choose_forward(model)
    assert forward.name == "flex_tree"
    assert_agrees_with_plain(forward, model, dialogue_rows("qwen3"), plain, tolerance=2e-3)
