"""Two real ranks on CPU make the update that one makes."""

import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file

from driftline import BadInputError
from driftline.distributed.placement import LaunchSpec
from driftline.store.artifacts import Draft
from support.manual import blocks
from support.models import save_tiny
from support.processes import survivors
from support.training import logged
from support.workspace import WITH_TESTS, Workspace

# Adam and clipping would both hide a gradient of the wrong size.
PLAIN = {"train.trl.optim": "sgd", "train.max_grad_norm": 0, "train.warmup": 0}
SMALL_PASSES = {"train.micro_batch_tokens": 120}
# The highest validation loss counts as the best, so that the kept checkpoint is an early one.
KEPT = {"train.keep_best": True, "train.validate_every": 2, "train.trl.greater_is_better": True}
CASES = {
    **{m: PLAIN | SMALL_PASSES | {"train.method": m} for m in ("drift", "mdpo", "dmpo", "mkto")},
    **{
        m: PLAIN | SMALL_PASSES | {"train.method": m, "train.max_steps": 2}
        for m in ("awr", "refuel")
    },
    "trunks": PLAIN | {"train.micro_batch_tokens": 8, "train.max_steps": 2},
    "own": PLAIN
    | SMALL_PASSES
    | {"train.method": "own.py:AnchoredReinforce", "train.max_steps": 2},
    "heads": PLAIN
    | SMALL_PASSES
    | {"train.method": "mah_dpo", "train.max_steps": 2, "train.checkpoint_minutes": 0}
    | {"score.scorers": {"correct": "math", "odd": {"kind": "regex", "pattern": "[13579]"}}},
    "sft": PLAIN | {"train.method": "sft", "train.forward": "padded"},
    "on_policy_sft": PLAIN | {"train.method": "on_policy_sft", "rounds": 2},
    "thinned": PLAIN | {"train.thinning": 1, "train.batch_size": 4, "weigh.beta": 0.01},
    "adam": {"train.checkpoint_minutes": 0, "train.gradient_checkpointing": True},
    "best_adapter": PLAIN | KEPT | {"train.lora": {"rank": 2}, "train.max_steps": 6},
    "resumed": {"train.checkpoint_minutes": 0, "train.epochs": 2},
}
COLLAPSING = SMALL_PASSES | {"train.method": "mdpo", "train.learning_rate": 1, "train.max_steps": 4}
RUNS = [(s, c) for s in ("ddp", "fsdp") for c in CASES if (s, c) != ("fsdp", "on_policy_sft")]


def weights(folder):
    stored = load_file(folder / "model.safetensors")
    stored.setdefault("lm_head.weight", stored["model.embed_tokens.weight"])  # if they are tied
    return torch.cat([stored[name].flatten() for name in sorted(stored)])


def assert_same_update(ours, alone, start):
    update = weights(alone.path) - weights(start)
    assert update.norm() > 1e-3
    assert (weights(ours.path) - weights(alone.path)).norm() < 1e-3 * update.norm()


def unfinish(trained):
    for file in ("manifest.json", "model.safetensors"):
        (trained.path / file).unlink()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The starting model, the workspaces by strategy, and each case's model from one rank."""
    folder = tmp_path_factory.mktemp("ranks")
    start = save_tiny(folder / "model", tie_word_embeddings=True)
    places = {name: Workspace(folder / name, start) for name in ("alone", "ddp", "fsdp")}
    for place in places.values():
        (place.folder / "own.py").write_text(blocks("writing-a-method.md", "python")[1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Draft, "clear_scratch", lambda draft: None)
        alone = {name: places["alone"].run("train", case) for name, case in CASES.items()}
    for strategy in ("ddp", "fsdp"):
        store = shutil.copytree(places["alone"].store, places[strategy].store)
        for name, artifact in alone.items():
            copy = store / artifact.manifest.name
            (copy / "manifest.json").unlink() if name == "resumed" else shutil.rmtree(copy)
    cases = [(places[s], CASES[case] | {"train.launch.strategy": s}) for s, case in RUNS]
    cases.append((places["ddp"], COLLAPSING))
    (folder / "cases").write_bytes(pickle.dumps(cases))
    launch = LaunchSpec(processes=2)
    program = [*launch.torchrun(), sys.executable, "-m", "support.two_ranks", folder / "cases"]
    variables = os.environ | launch.variables() | WITH_TESTS
    run = subprocess.run(program, env=variables, capture_output=True, text=True, timeout=900)
    assert run.returncode == 0, run.stderr[-8000:]
    assert run.stderr.count("resuming from") == 2
    assert run.stderr.count("mapping optimizer.pt") == 1  # under fsdp, on the second rank
    return start, places, alone


@pytest.mark.parametrize(("strategy", "case"), RUNS)
@pytest.mark.slow
def test_two_ranks_make_the_update_of_one_and_log_the_same(trained, strategy, case):
    start, places, alone = trained
    ours, expected = places[strategy].project(CASES[case]).artifacts("train")[-1], alone[case]
    assert (ours.manifest.details["ranks"], expected.manifest.details["ranks"]) == (2, 1)
    assert ours.manifest.counts == expected.manifest.counts
    assert ours.manifest.details["kept_step"] == expected.manifest.details["kept_step"]
    assert_same_update(ours, expected, start)
    metrics = set(expected.read("training_log")["metric"].to_pylist())
    for metric in metrics - {"computed_tokens", "rewards/accuracies", "eval_rewards/accuracies"}:
        assert logged(ours, metric) == pytest.approx(logged(expected, metric), rel=2e-3, abs=1e-4)


@pytest.mark.slow
def test_the_cases_leave_a_rank_idle_and_go_back_to_an_earlier_checkpoint(trained):
    _, places, alone = trained
    thinned, usual = (
        logged(places["fsdp"].project(CASES[case]).artifacts("train")[-1], "rank_balance").values()
        for case in ("thinned", "drift")
    )
    assert min(thinned) == 0.5 and max(usual) > 0.8
    best = alone["best_adapter"].manifest
    assert best.details["kept_step"] < best.counts["steps"]


@pytest.mark.slow
def test_replicated_ranks_share_a_prefix_among_micro_batches_and_sharded_ones_do_not(trained):
    _, places, _ = trained
    runs = (
        places[name].project(CASES["trunks"]).artifacts("train")[-1] for name in ("ddp", "fsdp")
    )
    replicated, sharded = (sum(logged(run, "computed_tokens").values()) for run in runs)
    assert replicated < sharded


@pytest.mark.slow
def test_two_ranks_see_a_collapse_where_one_does(trained):
    _, places, _ = trained
    ours, alone = (places[name].run("train", COLLAPSING).manifest for name in ("ddp", "alone"))
    assert (ours.details["ranks"], alone.details["ranks"]) == (2, 1)
    [found], [expected] = ([w.partition(",")[0] for w in m.warnings] for m in (ours, alone))
    assert found == expected and "has collapsed" in found


@pytest.mark.slow
def test_one_device_resumes_from_a_sharded_checkpoint(trained, tmp_path, capsys):
    start, places, alone = trained
    place = Workspace(tmp_path / "work", start)
    shutil.copytree(places["fsdp"].store, place.store)
    unfinish(place.project(CASES["adam"]).artifacts("train")[-1])
    assert_same_update(place.run("train", CASES["adam"]), alone["adam"], start)
    assert "resuming from" in capsys.readouterr().err


@pytest.mark.slow
def test_a_sharded_checkpoint_has_the_form_of_one_from_a_single_device(trained):
    _, places, alone = trained

    def form(artifact):
        folder = max(artifact.path.glob("scratch/checkpoint-*"))
        optimiser = torch.load(folder / "optimizer.pt")
        return (
            {
                name: weight.shape
                for name, weight in load_file(folder / "model.safetensors").items()
            },
            {number: state["exp_avg"].shape for number, state in optimiser["state"].items()},
            optimiser["param_groups"],
        )

    assert form(places["fsdp"].project(CASES["adam"]).artifacts("train")[-1]) == form(alone["adam"])


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"train.launch": {"nodes": 2}}, "each_node"),
        ({"train.launch": {"nodes": 2, "each_node": "no-such-srun -n2"}}, "no program no-such"),
        ({"train.launch.processes": 0}, "whole number from 1 or `auto`"),
        ({"train.launch.strategy": "fsdp", "train.method": "on_policy_sft"}, "to ddp"),
    ],
)
def test_a_launch_that_cannot_work_is_refused_before_sampling(workspace, settings, complaint):
    with pytest.raises(BadInputError, match=complaint):
        workspace.run("train", settings)
    assert not workspace.take_calls()


@pytest.mark.parametrize(("processes", "gpus"), [("auto", 0), (4, 2)])
def test_ranks_need_their_gpus(processes, gpus):
    with pytest.raises(BadInputError, match=f"has {gpus} GPU"):
        LaunchSpec(processes=processes).check(gpus)


@pytest.mark.slow
def test_the_command_trains_on_two_nodes_and_none_outlives_it(workspace, model_folder, monkeypatch):
    settings = {"train.epochs": 12, "train.checkpoint_minutes": 0} | PLAIN
    alone = workspace.run("train", settings)
    expected = shutil.move(alone.path, workspace.folder / "alone")
    with socket.create_server(("127.0.0.1", 0)) as free:
        rendezvous = f"127.0.0.1:{free.getsockname()[1]}"
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PET_LOCAL_ADDR", "127.0.0.1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    (workspace.folder / "twice").write_text('"$@" & "$@" && wait $!')
    launch = {"nodes": 2, "each_node": "sh twice", "rendezvous": rendezvous, "strategy": "fsdp"}
    settings |= {f"train.launch.{name}": value for name, value in launch.items()}
    arguments = ["--until=train", *(f"--set={name}={value}" for name, value in settings.items())]

    with workspace.start("run", *arguments) as first:
        while not list(alone.path.glob("scratch/checkpoint-*/whole")):
            assert first.poll() is None, first.stderr.read()
            time.sleep(0.02)
        started = psutil.Process(first.pid).children(recursive=True)
        first.send_signal(signal.SIGKILL)
        first.communicate(timeout=120)  # which ends once no process holds its pipes
    assert len(started) >= 2 and survivors(started) == []
    assert not (alone.path / "manifest.json").exists()

    again = workspace.cli("run", *arguments)
    assert again.returncode == 0 and "resuming from" in again.stderr, again.stderr
    ours = workspace.project(settings).artifacts("train")[-1]
    assert ours.manifest.details["ranks"] == 2
    assert_same_update(ours, type(alone)(expected, alone.manifest), model_folder)


@pytest.mark.slow
def test_a_ranks_error_reaches_the_user_as_one_message(workspace):
    workspace.run("weigh")
    settings = ["--set=train.launch.processes=2", "--set=train.max_length=2"]
    result = workspace.cli("run", "--until=train", *settings)
    assert result.returncode == 2
    assert "No row is left" in result.stderr and "Traceback" not in result.stderr
