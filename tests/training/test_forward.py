"""The prefix tree and padded rows against the model's own forward pass."""

import platform
import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention.flex_attention import create_mask
from torch.testing import assert_close
from transformers.masking_utils import sliding_window_causal_mask_function

from driftline.core.records import replay
from driftline.models.cpu import pack_weights, speed_up_linear_layers
from driftline.models.layout import AttentionScores, Visibility
from driftline.models.loading import load_model, model_without_weights
from driftline.models.packing import disagreement, plain_logprobs
from driftline.models.policy import Policy, PolicySpec
from driftline.models.samplers.embedded.decoders import SlotDecoder, choose_decoder
from driftline.training import flex, head, layouts
from driftline.training.choosing import choose_forward, expected_path
from driftline.training.flex import FlexTreeLayout
from driftline.training.forward import (
    NO_TRUNK,
    DenseTreeForward,
    FlexTreeForward,
    PaddedForward,
    TreeForward,
    pad,
)
from driftline.training.model import RowModel
from driftline.training.tree import PrefixTree
from driftline.training.trunk import Trunk
from support.checkpoints import MULTIMODAL, save_checkpoint
from support.models import (
    LAYER_KINDS,
    gradient,
    reference_logprobs,
    tiny_chat,
    tiny_model,
    trl_template,
)
from support.scripted import Replies, play

CPU = torch.device("cpu")
TREE = TreeForward()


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


def branching_rows():
    """Longer than any window. They part after long runs and after single tokens, or at once."""
    ids = partial(random.Random(0).choices, range(256))
    prompt, reply = ids(k=70), ids(k=5)
    ends = [reply + ids(k=20), reply + ids(k=3), reply[:4] + ids(k=2), reply, ids(k=30)]
    sequences = [*(prompt + end for end in ends), prompt[:1] + ids(k=6), ids(k=9)]
    return [SimpleNamespace(ids=one, turn=[0] + [1] * (len(one) - 1)) for one in sequences]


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


@pytest.mark.parametrize("architecture", LAYER_KINDS)
def test_every_kind_of_layer_trains_on_the_tree(architecture):
    model, rows = tiny_model(architecture), branching_rows()
    assert expected_path(model).startswith("a prefix tree")
    forward = choose_forward(model)
    assert forward.name == "tree"
    assert_agrees_with_plain(forward, model, rows, tiny_model(architecture))


@pytest.mark.parametrize("architecture", ["soft_caps", "delta_rule", "mamba2", "recurrent"])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=["autocast", "cast"])
def test_the_tree_holds_in_bfloat16(architecture, weights):
    model, rows = tiny_model(architecture, initializer_range=0.05).to(weights), branching_rows()
    forward = choose_forward(model)
    assert forward.name == "tree" and isinstance(choose_decoder(model, 4), SlotDecoder)
    scored = pad([row.turn for row in rows], -1, CPU) > 0
    with torch.autocast("cpu", torch.bfloat16):
        ours, plain = (
            way.logprobs(model, [row.ids for row in rows], scored)
            for way in (forward, PaddedForward())
        )
    ours.sum().backward()
    assert_close(ours, plain, atol=0.05, rtol=0)
    assert gradient(model).isfinite().all()


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_the_language_model_of_a_multimodal_one_is_packed(model_type, tmp_path):
    policy = Policy(PolicySpec(model=str(save_checkpoint(tmp_path, model_type))), {})
    assert expected_path(model_without_weights(policy)).startswith("a prefix tree")
    model = load_model(policy, "float32")
    forward = choose_forward(model)
    assert forward.name == "tree" and isinstance(choose_decoder(model, 4), SlotDecoder)
    assert_agrees_with_plain(forward, model, branching_rows(), tolerance=5e-4)


@pytest.mark.parametrize("architecture", ["sinks", "chunked", "delta_rule", "mamba2"])
def test_layers_that_are_recomputed_stay_on_the_tree(architecture):
    model = tiny_model(architecture)
    forward = choose_forward(model)
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable()
    passes = []
    model.model.layers[0].input_layernorm.register_forward_pre_hook(lambda *_: passes.append(1))
    assert_agrees_with_plain(forward, model.train(), branching_rows(), tiny_model(architecture))
    assert len(passes) == 2


@pytest.mark.parametrize("architecture", ["sliding", "soft_caps", "shared_keys", "chunked"])
@pytest.mark.parametrize("shift", [1, 10_000], ids=["off_by_one", "ignored"])
def test_the_start_up_comparison_catches_a_wrong_window(architecture, shift, monkeypatch, capsys):
    def wrongly(self, queries, keys):
        nearer = torch.minimum(keys + shift, queries)
        return self.mask_function(0, 0, queries, nearer)

    monkeypatch.setattr(Visibility, "__call__", wrongly)
    span = "attention_chunk_size" if architecture == "chunked" else "sliding_window"
    model = tiny_model(architecture, **{span: 400})  # far longer than the probes
    assert choose_forward(model).name == "padded"
    assert "differ from plain" in capsys.readouterr().err
    assert getattr(model.config, span) == 400


def test_the_dense_mask_holds_under_eager_attention():
    model = tiny_model()
    model.set_attn_implementation("eager")
    assert_agrees_with_plain(DenseTreeForward(), model, dialogue_rows("qwen3"))


@pytest.mark.parametrize("size", [1, 7, 50])
def test_attention_in_chunks_is_the_same_wherever_they_are_cut(monkeypatch, size):
    monkeypatch.setattr(layouts, "_MIN_CHUNK", size)
    monkeypatch.setattr(layouts, "_MAX_KEY_COPIES", 10_000)
    lengths, attend = [], AttentionScores.attend

    def spy(self, query, *others):
        lengths.append(query.shape[2])
        return attend(self, query, *others)

    monkeypatch.setattr(AttentionScores, "attend", spy)
    assert_agrees_with_plain(TREE, tiny_model("sinks"), branching_rows())
    assert max(lengths) == size


def test_a_model_that_keeps_its_own_attention_gets_the_dense_mask(capsys):
    model = tiny_model("own_attention")
    forward = choose_forward(model)
    assert forward.name == "dense_tree" and "dense tree mask" in capsys.readouterr().err
    assert_agrees_with_plain(forward, model, dialogue_rows("qwen3"))


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available(),
    reason="this processor keeps torch's own products",
)
def test_faster_linear_layers_give_the_same_values_and_gradients():
    wide = {"hidden_size": 256, "intermediate_size": 384, "mlp_bias": True}
    model, plain = (tiny_model(**wide, initializer_range=0.05) for _ in range(2))
    speed_up_linear_layers(model)
    assert type(model.lm_head) is not torch.nn.Linear
    assert_agrees_with_plain(TREE, model, dialogue_rows("qwen3"), plain)
    with torch.no_grad():
        pack_weights(model)
        for one in (model, plain):
            one.model.layers[0].mlp.up_proj.bias += 0.5
            one.lm_head.weight *= 2
        pack_weights(model)
        assert_close(*(reference_logprobs(one, [1, 2, 3, 4]) for one in (model, plain)))


def test_a_chunked_head_changes_nothing(monkeypatch):
    monkeypatch.setattr(head, "_LOGITS_PER_CHUNK", 3 * 264)
    model, lengths = tiny_model(), []
    model.lm_head.register_forward_hook(lambda _, __, logits: lengths.append(logits.shape[1]))
    assert_agrees_with_plain(TREE, model, dialogue_rows("qwen3"), tiny_model())
    assert max(lengths) == 3


@pytest.mark.parametrize(
    ("architecture", "reason"),
    [
        ("alibi", "position ids"),
        ("other_recurrence", "recurrent layers of an unknown kind"),
    ],
)
def test_models_that_cannot_be_packed_fall_back_with_one_line(architecture, reason, capsys):
    model = tiny_model(architecture)
    forward = choose_forward(model)
    [line] = [line for line in capsys.readouterr().err.splitlines() if "padded rows" in line]
    assert forward.name == "padded"
    assert reason in line and reason in expected_path(model)
    assert_agrees_with_plain(forward, model, dialogue_rows("qwen3"))


def test_a_model_that_can_be_packed_announces_no_fallback_and_also_runs_padded(capsys):
    model = tiny_model()
    choose_forward(model)
    assert "Training" not in capsys.readouterr().err
    assert_agrees_with_plain(PaddedForward(), model, dialogue_rows("qwen3"))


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
            assert tree.parents[node] == (path[depth - 1] if depth else -1)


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


@pytest.mark.parametrize("forward", [TREE, PaddedForward()], ids=["tree", "padded"])
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_ranks_get_every_row_once_and_like_numbers_of_tokens(forward, ranks):
    draw = random.Random(0)
    lengths = [draw.choice([5, 10, 100]) for _ in range(300)]
    units = [[[length, *draw.choices(range(99), k=length)]] for length in lengths]
    shares = forward.shares(units, ranks)
    assert sorted(number for share in shares for number in share) == list(range(300))
    loads = [sum(n for _, n in forward.split([units[i] for i in one], 400)) for one in shares]
    assert len(loads) == ranks and max(loads) < 1.15 * sum(loads) / ranks
    assert forward.shares(units[:1], ranks) == [[0]] + [[]] * (ranks - 1)


@pytest.mark.parametrize("trunk", [NO_TRUNK, Trunk(290)], ids=["whole", "after_a_trunk"])
@pytest.mark.parametrize("window", [16, 10_000])
def test_the_flex_mask_keeps_to_ancestors_within_the_window(trunk, window, monkeypatch):
    monkeypatch.setattr(flex, "_QUERIES_AT_ONCE", 128)
    tree = PrefixTree.build([[0] * 300 + [end] * 150 for end in (1, 2, 3)], CPU)
    rule = Visibility(sliding_window_causal_mask_function(window))
    blocks = FlexTreeLayout(tree, trunk).block_mask(rule)
    nodes, (queries, keys) = torch.arange(750), blocks.seq_lengths
    near = tree.sees(nodes[:, None], nodes) & (tree.depths[:, None] - tree.depths < window)
    expected = torch.zeros(queries, keys, dtype=torch.bool)
    expected[: 750 - trunk.length, :750] = near[trunk.length :]
    assert torch.equal(create_mask(blocks.mask_mod, 1, 1, queries, keys, CPU)[0, 0], expected)
    by_block = expected.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    assert torch.equal(blocks.to_dense()[0, 0].bool(), by_block.amax((1, 3)))
    assert torch.equal(blocks.full_kv_num_blocks[0, 0], by_block.amin((1, 3)).sum(1).int())


@pytest.mark.slow
@torch.no_grad()
def test_flex_attention_gives_the_chunked_trees_logprobs():
    """Forwards only: the CPU kernel, which takes a while to compile, has no backward pass."""
    model, rows = tiny_model("soft_caps", head_dim=64), dialogue_rows("qwen3")
    batch = [row.ids for row in rows], pad([row.turn for row in rows], -1, CPU) > 0
    chunked = TREE.logprobs(model, *batch)
    assert_close(FlexTreeForward().logprobs(model, *batch), chunked, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("shift", "agrees"), [(0.3, True), (30, False)])
def test_the_tolerance_in_bfloat16_follows_the_models_own_noise(shift, agrees):
    """Large weights make a deep model chaotic: one step of rounding moves its output by nats."""
    model = tiny_model(num_hidden_layers=12, initializer_range=0.6).bfloat16()
    plain = partial(plain_logprobs, model, list(range(20)))
    assert (disagreement(model, plain() + shift, plain, torch.bfloat16) is None) == agrees
    model = tiny_model(initializer_range=0.02).bfloat16()
    plain = partial(plain_logprobs, model, list(range(20)))
    assert "differ from plain" in disagreement(model, plain() + shift, plain, torch.bfloat16)


@pytest.mark.parametrize("gradient", [False, True])
def test_casts_of_the_weights_are_cached_only_for_a_backward_pass(gradient):
    row_model, cached = RowModel.of(tiny_model(), bf16=True), []
    row_model.model.lm_head.register_forward_hook(
        lambda *_: cached.append(torch.is_autocast_cache_enabled())
    )
    with torch.set_grad_enabled(gradient):
        row_model.idle()
    assert cached == [gradient]
