"""Several sources in one recipe: their own settings, their weights, and their shares."""

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from driftline import BadInputError
from support.whole_way import train_and_read

CHATS = [{"id": n, "prompt": f"Hi {n}", "response": "Hello"} for n in range(2)]
RATED = [
    {"id": n, "q": f"Sum {n // 2}", "response": f"It is {n}", "stars": 1 + 4 * (n % 2)}
    for n in range(4)
]
MIX = [
    {"source": "chats.jsonl", "weight": 3},
    {"source": "rated.jsonl", "prompt": "q", "reward": "stars", "pass_at": 4},
]


@pytest.fixture
def mixed(logs, model_folder):
    logs.write_tasks(CHATS, "chats.jsonl")
    logs.write_tasks(RATED, "rated.jsonl")
    logs.settings["trajectories"] = {"mix": MIX, "validation": 0}
    return logs.amend(
        policy={"model": str(model_folder)}, train={"method": "sft", "batch_size": 99}
    )


def test_each_source_is_read_in_its_own_way_and_its_shares_are_shown(mixed):
    model, page, card = train_and_read(mixed, {})
    ids = mixed.column("SELECT trajectory_id FROM logs ORDER BY 1")
    assert ids == ["chats:0", "chats:1", "rated:0", "rated:1", "rated:2", "rated:3"]
    assert mixed.column("SELECT id FROM dropped ORDER BY 1") == ["rated:0", "rated:2"]
    # At a token a byte and one to stop, the replies have 2 * 6 and 2 * 8 tokens.
    expected = "| chats | 3 | 2 | 50.0% | 42.9% | 69.2% |"
    assert expected in (mixed.release(model=True).path / "README.md").read_text()
    assert "69.2%" in page and "| chats | 3 | 2 | 50.0% | 50.0% | 75.0% |" in card
    assert "chats has no reward" in card and model.manifest.warnings == []


@pytest.mark.parametrize("method", ["sft", "drift"])
def test_a_weight_of_three_trains_as_three_copies_do(mixed, method):
    settings = {"train.method": method, "train.learning_rate": 1e-2, "train.trl": {"optim": "sgd"}}
    weighted = mixed.run("train", settings)
    equal = settings | {"trajectories.mix.0.weight": 1}
    assert mixed.states(equal)["score"] == "done"
    unweighted = mixed.run("train", equal)
    mixed.write_tasks(
        [row | {"id": f"{row['id']}-{n}"} for row in CHATS for n in range(3)], "chats.jsonl"
    )
    first, other, copied = (
        load_file(m.path / "model.safetensors")
        for m in (weighted, unweighted, mixed.run("train", equal))
    )
    assert_close(first, copied, atol=1e-7, rtol=0)
    assert max((first[name] - other[name]).abs().max() for name in first) > 1e-5


def test_given_pairs_and_rewards_both_give_pairs_and_a_source_that_gives_none_is_named(mixed):
    mixed.write_tasks([{"prompt": "Tea?", "chosen": "Yes", "rejected": "No"}], "pairs.jsonl")
    model = mixed.amend(trajectories={"mix": [*MIX, "pairs.jsonl"]}, train={"method": "mdpo"}).run(
        "train"
    )
    assert [own["rows"] for own in model.manifest.details["sources"].values()] == [0, 4, 2]
    assert "The source chats gives no row to train on" in model.manifest.warnings[0]


def test_a_release_of_a_mix_keeps_its_weights(mixed):
    mixed.release("mixed")
    model = mixed.run("train", {"trajectories": "mixed@1"})
    assert model.manifest.spec["mix"] == {"chats": 3, "rated": 1}
    assert [own["rows"] for own in model.manifest.details["sources"].values()] == [2, 2]


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"mix": MIX, "source": "chats.jsonl"}, "either `source` or `mix`"),
        ({"mix": ["chats.jsonl"] * 2}, "two sources would be called 'chats'"),
        ({"mix": [MIX[0] | {"weight": 0}]}, r"mix\.0\.weight: .*greater than 0"),
        ({"mix": [MIX[0] | {"wieght": 1}]}, "Did you mean 'weight'"),
        ({"mix": [MIX[0], "empty.jsonl"]}, "The source empty in trajectories.mix has no rows"),
        (
            {"mix": [MIX[0], "rated.jsonl"], "skip_bad_rows": True},
            "No row can be used.*rated.jsonl",
        ),
    ],
)
def test_a_bad_mix_is_refused(mixed, section, message):
    mixed.write_tasks([], "empty.jsonl")
    with pytest.raises(BadInputError, match=message):
        mixed.run("tasks", {"trajectories": section})
