"""A judge's model has work in hand while the last calls of a shard are still out."""

import asyncio
import json
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from driftline import Completion
from driftline.core.overlap import overlapped
from driftline.models.samplers.embedded.engine import EmbeddedEngine
from driftline.scorers.cases import CaseReader
from support.judges import HANG, Held
from support.logs import attempts

SHARDS = {"sample.tasks_per_shard": 5, "sample.per_task": 1, "sample.environment": "single"}
SHARDS |= {"tasks.holdout": 0}
ROWS = 20


@pytest.mark.parametrize(
    "replicas", [{}, pytest.param({"score": 1}, marks=pytest.mark.slow)], ids=["alone", "replica"]
)
def test_an_endpoint_is_asked_about_the_next_shard_while_a_call_is_out(workspace, server, replicas):
    all_are_in = threading.Event()

    def script(_):
        if len(server.calls) == ROWS:
            all_are_in.set()
        return Held("Score: 4", all_are_in) if len(server.calls) == 1 else "Score: 4"

    server.script = script
    judge = server.judge("rubric", rubric="x", timeout=30, retries=0)
    scores = workspace.run("score", SHARDS | {"score.scorers.judge": judge, "replicas": replicas})
    assert len(scores.shards("scores")) == 4
    counts = scores.manifest.counts
    assert (counts["trajectories_ok"], counts["calls"]) == (ROWS, ROWS)


def test_so_is_a_judge_on_our_own_sampler(workspace, roomy_model, monkeypatch):
    asked = []

    async def generate(_, request):
        asked.append(request)
        async with asyncio.timeout(30):
            while request is asked[0] and len(asked) < ROWS:
                await asyncio.sleep(0.01)
        return Completion([*b"4", request.stop_ids[0]], [0.0, 0.0])

    monkeypatch.setattr(EmbeddedEngine, "generate", generate)
    judge = {"kind": "rubric", "rubric": "x", "model": str(roomy_model), "sampler": "transformers"}
    settings = SHARDS | {"score.scorers.judge": judge, "score.max_failure_rate": 1}
    assert workspace.run("score", settings).manifest.counts["calls"] == ROWS


def test_batches_that_overlap_pay_once_for_the_same_question(logs, server):
    released, usage = threading.Event(), Counter()
    server.script = lambda _: Held("Score: 4", released)
    logs.write(attempts("same")).score_with(judge=server.judge("rubric", rubric="x"))
    sample, project = logs.run("sample"), logs.project()
    cases = CaseReader.among(project.artifacts("sample")).of(sample.shards("trajectories")[0])
    judge = project.recipe.scorers["judge"]
    with judge.scoring(project.store, usage) as scoring, ThreadPoolExecutor(2) as threads:
        both, deadline = threads.map(scoring, [cases, cases]), time.monotonic() + 30
        while not usage["calls_saved"] and time.monotonic() < deadline:
            time.sleep(0.01)
        released.set()
        assert [scored.verdicts[0][None].value for scored in both] == [4, 4]
    assert len(server.calls) == 1


@pytest.mark.slow
def test_ctrl_c_ends_a_stage_whose_calls_hang(workspace, server):
    server.script = lambda _: HANG
    settings = SHARDS | {"score.scorers.judge": server.judge("rubric", rubric="x")}
    arguments = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
    with workspace.start("run", "--until=score", *arguments) as run:
        try:
            while len(server.calls) < 16:
                assert run.poll() is None, run.stderr.read()
                time.sleep(0.05)
            run.send_signal(signal.SIGINT)
            errors = run.communicate(timeout=60)[1]
        finally:
            run.kill()
    assert run.returncode != 0 and "Traceback" not in errors and len(server.calls) == 16


def test_overlapped_work_keeps_its_order_and_reads_only_so_far_ahead():
    third_is_done, items = threading.Event(), iter(range(1000))

    def work(item):
        if item == 2:
            third_is_done.set()
        return item if item or third_is_done.wait(30) else None

    results = overlapped(2, work, items)
    assert [next(results) for _ in range(3)] == [0, 1, 2] and next(items) < 30
    results.close()
