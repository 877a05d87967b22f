"""A method in a user's file: the manual's examples, its key, and the mistakes that are caught."""

import pickle
import subprocess
import sys

import pytest
import yaml

from driftline import BadInputError
from driftline.methods import BUILT_IN
from driftline.methods.loss_check import check_loss
from driftline.recipe.training import TrainSection
from support.manual import blocks
from support.training import logged
from support.whole_way import train_and_read
from support.workspace import Workspace

SIMPO, REINFORCE = blocks("writing-a-method.md", "python")
MINE = {"train.method": "mine.py:Mine"}


def write_method(workspace, *lines):
    body = "".join(f"    {line}\n" for line in lines)
    (workspace.folder / "mine.py").write_text(
        f"from driftline import *\nclass Mine(Method):\n{body}"
    )


@pytest.fixture(scope="module")
def place(tmp_path_factory, model_folder):
    """Its sample serves every test that trains."""
    return Workspace(tmp_path_factory.mktemp("own") / "work", model_folder)


def test_the_manuals_simpo_trains_as_the_built_in_one_under_any_split(place):
    (place.folder / "simpo.py").write_text(SIMPO)
    section = yaml.safe_load(blocks("writing-a-method.md", "yaml")[0])["train"]
    settings = {f"train.{name}": value for name, value in section.items()}
    ours = place.run("train", settings | {"train.micro_batch_tokens": 1, "train.forward": "padded"})
    built_in = place.run("train", settings | {"train.method": "simpo"})
    assert len(logged(ours, "loss")) > 1
    assert logged(ours, "loss") == pytest.approx(logged(built_in, "loss"), rel=1e-4)
    assert ours.manifest.spec["method"] == "SimPO" and "reference" not in place.states(settings)


def test_the_manuals_method_on_groups_goes_the_whole_way(place):
    (place.folder / "reinforce.py").write_text(REINFORCE)
    model, page, _ = train_and_read(place, {"train.method": "reinforce.py:AnchoredReinforce"})
    assert logged(model, "grad_norm")[1] > 0.01 and "AnchoredReinforce" in page


@pytest.mark.parametrize(
    "dataset", ["WeightedTrajectories", "WeightedTurns", "Labels", "Successes"]
)
def test_every_data_set_gives_the_reference_of_exactly_its_trained_tokens(place, dataset):
    loss = "def loss(self, batch): return batch.token_log_ratios.abs().sum(1) + 2 * batch.log_ratio"
    write_method(place, f"dataset = {dataset}", "needs_reference = 'tokens'", loss)
    model = place.run("train", MINE | {"train.max_steps": 2, "train.warmup": 0})
    first, second = logged(model, "loss").values()
    assert first == pytest.approx(0, abs=1e-3) and abs(second) > 0.01


def test_its_code_and_settings_are_in_the_key_and_its_place_is_not(place):
    place.run("pair")

    def key(file="mine.py", **own):
        settings = {f"train.{name}": value for name, value in own.items()}
        return place.project({"train.method": f"{file}:Mine"} | settings).status("train")[-1].key

    lines = "dataset = Pairs", "seed: int = 1", "def loss(self, b): return -b.chosen.logprob"
    write_method(place, *lines)
    (place.folder / "moved.py").write_bytes((place.folder / "mine.py").read_bytes())
    first = key()
    assert first == key("moved.py") != key(seed=2)  # the job has a `seed` of its own
    write_method(place, *lines, "# edited")
    assert key() not in (first, None)


def test_its_entry_under_methods_is_found_however_its_file_is_spelt(workspace):
    (workspace.folder / "simpo.py").write_text(SIMPO)
    own = yaml.safe_load(blocks("writing-a-method.md", "yaml")[1])
    betas = [
        workspace.project(own | {"train.method": name}).recipe.train.method.beta
        for name in ("./simpo.py:SimPO", f"{workspace.folder}/simpo.py:SimPO", "mdpo")
    ]
    assert betas == [2.5, 2.5, 0.1]


def test_a_step_baseline_may_be_a_tensor_and_a_broken_hook_shows_before_sampling(place, workspace):
    loss = "def loss(self, batch): return (batch.log_ratio - batch.baseline).square()"
    hook = "def step_baseline(self, ratios): return ratios.sum() + 2"
    write_method(place, "dataset = Labels", "needs_reference = True", hook, loss)
    model = place.run("train", MINE | {"train.max_steps": 1})
    assert [logged(model, m)[1] for m in ("kl", "loss")] == pytest.approx([2, 4], abs=1e-2)
    hook = "def group_baseline(self, rewards): return rewards.mean()"
    write_method(workspace, "dataset = Groups", hook, LOSS)
    with pytest.raises(BadInputError, match=r"a hook fails.*no attribute 'mean'"):
        workspace.check(MINE)


def test_another_rank_gets_it_from_its_file(workspace):
    write_method(workspace, "dataset = Pairs", "scale: int = 1", "def loss(self, b): return 7")
    train = workspace.project(MINE | {"train.scale": 3}).recipe.train
    program = "import pickle, sys; m = pickle.load(sys.stdin.buffer).method; print(m.scale, m.name)"
    run = subprocess.run(
        [sys.executable, "-c", program], input=pickle.dumps(train), capture_output=True
    )
    assert run.stdout == b"3 Mine\n", run.stderr


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ("-batch.logprob.mean()", "one value for each example"),
        ("batch.logprob * batch.reward.mean()", "depend on how a step is split"),
        ("batch.token_logprobs.exp().sum(1)", "leave out padding"),
        ("batch.reward.mean() * (batch.logprob - batch.logprob.detach())", "how a step is split"),
        ("batch.logprob.sign()", "has no gradient"),
        ("(batch.logprob + 1).square().sqrt()", "gradient is not finite"),
        ("batch.logprob.detach()", "has no gradient"),
        ("batch.logprob.log()", "not finite"),
        ("batch.log_ratio", "Set `needs_reference = True`"),
        ("batch.token_log_ratios.sum(1)", "Set `needs_reference = 'tokens'`"),
        ("batch.weight * batch.logprob", "gives no `weight`"),
        ("batch.chosen.logprob", "AttributeError.*chosen"),
    ],
)
def test_a_wrong_loss_is_refused_before_sampling(workspace, loss, message):
    write_method(workspace, "dataset = Groups", f"def loss(self, batch): return {loss}")
    with pytest.raises(BadInputError, match=f"train.method: .*{message}"):
        workspace.run("train", MINE)
    assert workspace.take_calls() == []


LOSS = "def loss(self, batch): return -batch.logprob"


@pytest.mark.parametrize(
    ("lines", "settings", "message"),
    [
        ([LOSS], {}, "train.method: Mine must name a `dataset`"),
        (["dataset = Groups"], {"train.x": 1}, "train.method: Mine must define loss"),
        (["dataset = Groups", "epochs: int = 2", LOSS], {}, "`epochs` is a setting of every"),
        (["dataset = Groups", "scale: int = 2", LOSS], {"train.scale": "x"}, "train.scale: Input"),
        (["dataset = Groups", "scale: int = 2", LOSS], {"train.scal": 1}, "Did you mean 'scale'"),
        (["dataset = Groups", "source: str = 'a'", LOSS], {}, "cannot be named `source`"),
        (["dataset = Groups", "scale: int", LOSS], {}, "train.scale: this setting is required"),
        (["dataset = Labels", "def step_baseline(self, x): return 0", LOSS], {}, "needs_reference"),
    ],
)
def test_a_wrong_class_or_setting_is_named(workspace, lines, settings, message):
    write_method(workspace, *lines)
    with pytest.raises(BadInputError, match=message):
        workspace.project(MINE | settings)


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_loss_passes_the_same_check(name):
    method = TrainSection(method=name).method
    assert method.name == name and check_loss(method) is None


def test_no_built_in_method_imports_torch_before_it_trains():
    program = (
        "import sys; from driftline.recipe.training import BUILT_IN, TrainSection\n"
        "print(len([TrainSection(method=name) for name in BUILT_IN]), 'torch' in sys.modules)"
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout == f"{len(BUILT_IN)} False\n", run.stderr
