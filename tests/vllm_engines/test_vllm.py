"""Both vLLM samplers against a real engine, with transformers as the yardstick.

An engine is slow to start, so the real model runs twice: in process with a LoRA adapter, and as a
server after training, with a generation config that would spoil the sample if it had a say.
"""

import asyncio
import importlib.util
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, GenerationConfig

from driftline import BadInputError, DriftlineError
from driftline.core.records import replay
from driftline.models.samplers.vllm import VllmSampler
from driftline.store.rows import stream_groups
from support.checkpoints import save_checkpoint
from support.logs import Logs, attempts
from support.models import reference_logprobs, save_adapter, save_tiny
from support.on_policy import ONE_STEP_A_ROUND, largest_gap
from support.processes import survivors
from support.training import policy_in
from support.workspace import Workspace, sums

pytestmark = pytest.mark.vllm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVER = "vllm.entrypoints.launchers.api_server.entry"  # `vllm serve` fails in the CPU build
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # As on a GPU, the engine runs the model itself. On a CPU it would busy-wait for a worker.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TRITON_F32_DEFAULT": "ieee",  # or a GPU's attention rounds float32 to ten bits
}
ENGINE_ARGS = {
    "enforce_eager": True,
    "enable_chunked_prefill": False,  # on CPU, a seeded request that is chunked kills the engine
    "max_num_seqs": 24,  # all of a sample at once
    "max_num_batched_tokens": 256,  # the warm-up runs a batch of this size
}
TURNS = ("fall asleep", "wake up")
IN_PROCESS = {"kind": "vllm", "engine_args": ENGINE_ARGS}
ON_A_GPU = torch.cuda.device_count() > 0
WITH_AN_ADAPTER = {"policy.dtype": "float16"} if ON_A_GPU else {}
LARGEST_GAP = {"float16": 0.08, "float32": 2e-3, "auto": 2e-3}
SETTINGS = {
    "policy.dtype": "float32" if ON_A_GPU else "auto",
    "policy.max_context": 256,
    "tasks.system": "Answer briefly.",
    "tasks.holdout": 0,
    "sample.max_tokens": 16,
    "sample.temperature": 0.8,
}


@pytest.fixture(scope="module", autouse=True)
def _vllm_environment():
    assert importlib.util.find_spec("vllm"), "run these with `make test-vllm`"
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        yield


def sample(folder, model, overrides):
    """Samples through the command line, as a user would."""
    workspace = Workspace(folder, model)
    workspace.write_tasks(sums(6))
    overrides = SETTINGS | overrides
    arguments = [f"--set={key}={value}" for key, value in overrides.items()]
    result = workspace.cli("run", "--until=sample", *arguments)
    assert result.returncode == 0, result.stderr[-6000:]
    return workspace.project(overrides).artifacts("sample")[-1]


@pytest.fixture(scope="module")
def in_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("in-process")
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    adapted = save_adapter(base, folder / "adapter", rank=1)  # a CPU copies it for each token
    overrides = {"sample.sampler": IN_PROCESS, "policy.adapter": str(folder / "adapter")}
    overrides["replicas.sample"] = 1  # the on-policy tests run it without one
    return sample(folder, MODEL, overrides | WITH_AN_ADAPTER), adapted


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    one_step = {"train.max_steps": 1, "train.warmup": 0, "train.learning_rate": 1e-5}
    trained = (
        Workspace(folder / "training", MODEL).run("train", one_step | {"tasks.validation": 0}).path
    )
    opinionated = {"do_sample": True, "top_k": 1, "repetition_penalty": 1.3, "eos_token_id": 2}
    GenerationConfig(**opinionated).save_pretrained(trained)

    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    command = [sys.executable, "-m", SERVER, f"--model={trained}"]
    command += ["--host=127.0.0.1", f"--port={port}", "--dtype=float32", "--max-model-len=512"]
    command += ["--enforce-eager", "--no-enable-chunked-prefill", "--max-num-seqs=24"]
    command += ["--max-num-batched-tokens=512"]
    command += ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    log = folder / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + 900
        while not is_healthy(port):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(1)
        sampler = {"kind": "server", "base_url": f"http://127.0.0.1:{port}/v1"}
        artifact = sample(folder / "sampling", trained, {"sample.sampler": sampler})
        judged = judge(folder / "judging", trained, sampler)
        taught = teach(folder / "teaching", trained, sampler["base_url"])
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    model = AutoModelForCausalLM.from_pretrained(trained, dtype=torch.float32)
    return artifact, model, judged, taught


@pytest.fixture(scope="module")
def served(server):
    return server[:2]


def judge(folder, model, sampler):
    """Scores two replies with each judge at the chat endpoint, and with a rubric by token ids."""

    def held_to(pattern):  # so small a model keeps to no form by itself
        request = {"structured_outputs": {"regex": pattern}, "max_tokens": 16}
        return {"model": str(model), "base_url": sampler["base_url"], "request": request}

    rubric = {"kind": "rubric", "rubric": "Is it a capital?", "explain": False}
    logs = Logs(folder).write(attempts("Paris", "Soup"))
    logs.score_with(
        chat=rubric | held_to("Score: [1-5]"),
        by_ids=rubric | {"model": str(model), "sampler": sampler},
        embedded=rubric | {"model": str(model), "sampler": "transformers"},
        checklist={"kind": "checklist", "items": ["Is it a city?"]} | held_to("Verdict: (yes|no)"),
        pairwise={"kind": "pairwise"} | held_to("Verdict: [AB]"),
    )
    logs.run("score")
    return logs


def teach(folder, model, base_url):
    """The served model plays a tool environment for a tiny student."""
    workspace = Workspace(
        folder, save_tiny(folder.with_name("student"), max_position_embeddings=2048)
    )
    workspace.write_tasks(sums(4))
    (folder / "tools.py").write_text(
        'def flip(side: bool):\n    """Flips."""\n    return not side\n'
    )
    # So small a model makes no call by itself. The server's parser still has to read this one.
    call = r'<tool_call>\{"name": "flip", "arguments": \{"side": (true|false)\}\}</tool_call>'
    teacher = {"kind": "chat", "base_url": base_url, "model": str(model)}
    tools = {"kind": "tools", "functions": ["tools.py:flip"], "max_turns": 2, "verifier": "exact"}
    settings = {
        "sample.sampler": teacher | {"request": {"structured_outputs": {"regex": call}}},
        "sample.environment": tools | {"sandbox": {"isolation": "process"}},
        "sample.per_task": 1,
        "sample.max_tokens": 96,
        "train.method": "sft",
        "sample.temperature": 0,
        "tasks.holdout": 0,
        "tasks.validation": 0,
    }
    return workspace.run("sample", settings)


def is_healthy(port):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
            return True
    except OSError:
        return False


@pytest.fixture(scope="module", params=["in_process", "served"])
def run(request):
    artifact, model = request.getfixturevalue(request.param)
    return list(stream_groups(artifact)), model


@torch.no_grad()
def test_logprobs_agree_with_transformers_in_every_turn(run):
    groups, model = run
    settings = SETTINGS | (WITH_AN_ADAPTER if isinstance(model, PeftModel) else {})
    trajectories = [trajectory for group in groups for trajectory in group]
    assert len(trajectories) == 24
    assert max(len(trajectory.turns) for trajectory in trajectories) == 3
    gaps = []
    for trajectory in trajectories:
        sequence = replay(trajectory.turns)
        plain = reference_logprobs(model, sequence.ids)[torch.tensor(sequence.turn) > 0]
        gaps.append(plain - torch.tensor([p for turn in trajectory.turns for p in turn.logprobs]))
    gaps, allowed = torch.cat(gaps).abs(), LARGEST_GAP[settings["policy.dtype"]]
    print(f"largest gap: {gaps.max():.1e}")
    # From run to run, vLLM's CPU build can be off by up to 1e-4 on average and 3e-3 at one token.
    # Leaving out the adapter would give about 0.3 and 2.
    assert gaps.mean() < allowed / 4
    assert gaps.max() < (allowed if ON_A_GPU else 4 * allowed)


def test_stop_tokens_are_kept_and_cut_off_replies_are_named(run):
    turns = [turn for group in run[0] for trajectory in group for turn in trajectory.turns]
    assert {(turn.stop_reason, turn.token_ids[-1] == 2) for turn in turns} == {
        ("stop", True),
        ("max_tokens", False),
    }
    assert {len(turn.token_ids) for turn in turns if turn.cut_off} == {16}


def test_a_real_teachers_calls_are_run_and_written_for_the_student(server):
    for [trajectory] in stream_groups(server[3]):
        call, result = trajectory.messages[-3:-1]
        assert [turn.tool_status for turn in trajectory.turns] == ["ok", "not_run"]
        assert result["content"].lower() == ("false" if "true" in call["content"] else "true")
        assert trajectory.turns[0].text.startswith('<tool_call>\n{"name": "flip"')
    assert server[3].manifest.counts["trajectories"] == 4


def test_each_judge_gets_verdicts_and_odds_from_a_real_server(server):
    logs = server[2]
    assert logs.column("SELECT status FROM scores") == ["ok"] * 10
    query = "SELECT value FROM scores WHERE scorer = '{}' ORDER BY trajectory_id"
    chat, by_ids, embedded = (logs.column(query.format(n)) for n in ("chat", "by_ids", "embedded"))
    assert len(chat) == len(by_ids) == 2
    assert by_ids == pytest.approx(embedded, abs=2e-3)
    assert all(1 < value < 5 and not value.is_integer() for value in (*chat, *by_ids))
    counts = {
        a.manifest.spec.get("name"): a.manifest.counts for a in logs.project().artifacts("score")
    }
    assert counts["pairwise"]["calls"] == 2 and counts["chat"]["prompt_tokens"] > 200


def test_the_rollouts_of_a_task_differ(run):
    assert min(len({trajectory.turns[0].text for trajectory in group}) for group in run[0]) > 1


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["weight reload", "new adapter"])
def test_one_engine_follows_the_rounds_of_on_policy_sft(tmp_path, monkeypatch, lora):
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "INFO")
    if not lora:  # new weights must reach a separate worker too
        monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")
    model = save_tiny(tmp_path / "model", head_dim=32)  # the smallest that vLLM's kernels take
    workspace = Workspace(tmp_path / "work", model)
    overrides = SETTINGS | ONE_STEP_A_ROUND | {"sample.sampler": IN_PROCESS, "train.lora": lora}
    overrides |= WITH_AN_ADAPTER if lora else {}
    arguments = [f"--set={key}={json.dumps(value)}" for key, value in overrides.items()]
    result = workspace.cli("run", "--until=train", *arguments)
    assert result.returncode == 0, result.stderr[-6000:]
    trained = workspace.project(overrides).artifacts("train")[-1]
    assert trained.manifest.details["engines_started"] == 1
    assert "Traceback" not in result.stderr
    # The CPU build pauses and resumes like any other, though it has no memory to free.
    assert re.findall("fall asleep|wake up", result.stderr) == [*2 * TURNS, TURNS[0]]

    # Training again on the stored first two rounds gives the weights that sampled the third.
    shorter = overrides | {"rounds.count": 2}
    folder = workspace.project(shorter).status("train")[-1].path
    for table in ("trajectories", "turns"):
        (folder / table).mkdir(parents=True)
        for shard in trained.shards(table)[:2]:
            shutil.copy(shard, folder / table)
    gap = largest_gap(trained, 3, workspace.run("train", shorter).path)
    assert gap < LARGEST_GAP[overrides["policy.dtype"]]
    assert largest_gap(trained, 3, model) > 0.1


def test_an_engine_gets_its_share_and_the_batch_sizes_for_offline_work(tmp_path, monkeypatch):
    from vllm.v1.engine.async_llm import AsyncLLM

    configs = []

    def note(_, vllm_config, **__):
        configs.append(vllm_config)
        raise RuntimeError("it need not start")

    monkeypatch.setattr(AsyncLLM, "__init__", note)
    monkeypatch.setattr(AsyncLLM, "shutdown", lambda _: None)
    policy = policy_in(save_tiny(tmp_path, head_dim=32))
    with pytest.raises(DriftlineError, match="it need not start"):
        asyncio.run(VllmSampler().with_gpu_share(0.4).start(policy, 256))
    [config] = configs
    assert config.cache_config.gpu_memory_utilization == 0.4
    # Without a usage context they are 128 and 2,048 on any hardware.
    assert config.scheduler_config.max_num_seqs >= 256
    assert config.scheduler_config.max_num_batched_tokens >= 4096


def test_an_adapter_in_float32_is_refused_on_a_gpu(tmp_path, monkeypatch):
    from vllm.platforms import current_platform

    monkeypatch.setattr(current_platform, "is_cuda_alike", lambda: True)
    folder = save_tiny(tmp_path / "model", head_dim=32)
    save_adapter(AutoModelForCausalLM.from_pretrained(folder), tmp_path / "adapter")
    policy = policy_in(folder, adapter=str(tmp_path / "adapter"), dtype="float32")
    with pytest.raises(BadInputError, match="adapter only in half precision"):
        asyncio.run(VllmSampler().start(policy, 256))


def test_an_engine_ends_when_every_process_above_it_is_killed_at_once(tmp_path, monkeypatch):
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")  # so that the engine has a child too
    workspace = Workspace(tmp_path / "work", save_tiny(tmp_path / "model", head_dim=32))
    environment = {"kind": "support.processes:Stuck", "note": str(tmp_path / "reached")}
    overrides = SETTINGS | {"sample.sampler": IN_PROCESS, "sample.environment": environment}
    overrides |= {"score.scorers.correct": "math"}
    arguments = [f"--set={key}={json.dumps(value)}" for key, value in overrides.items()]
    with workspace.start("run", "--until=sample", *arguments) as run:
        while not (tmp_path / "reached").exists():
            assert run.poll() is None, run.stderr.read()[-6000:]
            time.sleep(0.1)
        started = psutil.Process(run.pid).children(recursive=True)
        [engine] = (process for process in started if "EngineCore" in process.name())
        worker = engine.parent()
        worker.suspend()  # so that it cannot react to the command's end
        run.kill()
        worker.kill()
    assert survivors(started) == []


def test_a_model_with_adapted_experts_is_served_in_bfloat16_from_a_rounded_copy(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "INFO")  # at which it names the folder that it loads
    shape = {"head_dim": 32, "moe_intermediate_size": 32, "initializer_range": 0.05}
    original = save_checkpoint(tmp_path / "model", "qwen3_moe", **shape)
    trained = Workspace(tmp_path / "training", original).run("train", {"train.lora": {}}).path
    workspace = Workspace(tmp_path / "sampling", trained)
    overrides = SETTINGS | {
        "sample.sampler": IN_PROCESS,
        "sample.per_task": 1,
        "sample.environment.max_turns": 1,
        "policy.dtype": "bfloat16",
    }
    arguments = [f"--set={key}={json.dumps(value)}" for key, value in overrides.items()]
    result = workspace.cli("run", "--until=sample", *arguments)
    assert result.returncode == 0, result.stderr[-6000:]
    [copy] = set(re.findall(r"/[\w/.-]*driftline-rounded-\w+", result.stdout + result.stderr))
    assert not Path(copy).exists()

    groups = stream_groups(workspace.project(overrides).artifacts("sample")[-1])
    turns = [trajectory.turns[0] for group in groups for trajectory in group]

    def mean_gap(folder):
        model, gaps = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), []
        for turn in turns:
            plain = reference_logprobs(model, replay([turn]).ids)[-len(turn.token_ids) :]
            gaps.append(plain - torch.tensor(turn.logprobs))
        return torch.cat(gaps).abs().mean().item()

    print(
        f"mean gap: {mean_gap(trained):.1e} to the trained model, {mean_gap(original):.1e} before"
    )
    assert mean_gap(trained) < 0.02 < mean_gap(original) / 5
