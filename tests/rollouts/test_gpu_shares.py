"""Models that share a GPU get shares that add up, and their engines are started with them."""

import pytest
import torch
from pydantic import TypeAdapter

from driftline import BadInputError
from driftline.distributed import local
from driftline.environments import AnyEnvironment
from driftline.models.samplers.auto import AutoSampler
from driftline.models.samplers.embedded import EmbeddedSampler
from driftline.models.samplers.server import ServerSampler
from driftline.models.samplers.vllm import VllmSampler
from driftline.rollouts.gpu_shares import gpu_shares
from driftline.scorers.judges.reward_model import RewardModel
from driftline.scorers.judges.rubric import Rubric
from support.on_policy import ONE_STEP_A_ROUND

URL = "http://127.0.0.1:1"


def vllm(**engine_args):
    return VllmSampler(engine_args=engine_args)


def teacher(**partner):
    settings = {"kind": "teacher", "partner": {"model": "a/b"} | partner}
    return TypeAdapter(AnyEnvironment).validate_python(settings)


@pytest.mark.parametrize(
    ("models", "expected"),
    [
        ([vllm()], {"policy": 0.92}),
        ([None, None, RewardModel(model="a/b")], {"scorer": 0.92}),
        ([vllm(), teacher()], {"policy": 0.445, "partner": 0.445}),
        ([vllm(), teacher(base_url=URL)], {"policy": 0.92}),
        ([ServerSampler(base_url=URL), teacher()], {"partner": 0.92}),
        ([vllm(gpu_memory_utilization=0.7), teacher()], {"policy": 0.7, "partner": 0.19}),
        (
            [vllm(), teacher(sampler=vllm(gpu_memory_utilization=0.1))],
            {"policy": 0.79, "partner": 0.1},
        ),
    ],
)
def test_models_divide_what_the_recipe_has_not_given_out(models, expected):
    assert gpu_shares(*models) == expected


@pytest.mark.parametrize(
    ("models", "keeps", "expected"),
    [
        ([vllm()], 0, {"policy": 0.89, "trainer": 0.89}),
        ([vllm()], 0.09, {"policy": 0.8, "trainer": 0.89}),
        ([vllm(gpu_memory_utilization=0.3)], 0, {"policy": 0.3, "trainer": 0.89}),
        ([vllm(enable_sleep_mode=False)], 0, {"policy": 0.3, "trainer": 0.59}),
        (
            [vllm(), None, Rubric(model="a/b", rubric="x")],
            0,
            {"policy": 0.43, "scorer": 0.43, "trainer": 0.43},
        ),
    ],
)
def test_the_policy_and_its_trainer_have_the_same_memory_in_turn(models, keeps, expected):
    assert gpu_shares(*models, trainer_keeps=keeps) == expected


@pytest.mark.parametrize("partners", [{}, {"gpu_memory_utilization": 0.2}])
def test_shares_that_leave_no_room_are_refused(partners):
    with pytest.raises(BadInputError, match=r"0\.9 for the policy.*gpu_memory_utilization"):
        gpu_shares(vllm(gpu_memory_utilization=0.9), teacher(sampler=vllm(**partners)))


def test_the_default_sampler_keeps_to_its_share_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    placed = AutoSampler().with_gpu_share(0.4)
    assert placed.engine_args == {"gpu_memory_utilization": 0.4}
    assert placed.identity() == AutoSampler().identity()


@pytest.fixture
def started(monkeypatch):
    """The share with which each vLLM engine is started. An embedded one takes its place."""
    shares = []

    async def start(self, policy, context_limit):
        shares.append(self.gpu_share)
        return await EmbeddedSampler().start(policy, context_limit)

    async def follow(self, learner, context_limit, engine):
        return await start(self, learner.snapshot(), context_limit)

    monkeypatch.setattr(VllmSampler, "check", lambda *_: None)
    monkeypatch.setattr(VllmSampler, "start", start)
    monkeypatch.setattr(VllmSampler, "follow", follow)
    return shares


def with_a_teacher(model, **sampler):
    own = {"model": str(model), "sampler": {"kind": "vllm"} | sampler, "max_tokens": 1}
    environment = {"kind": "teacher", "partner": own, "max_turns": 1}
    return {"sample.sampler": "vllm", "sample.per_task": 1, "sample.environment": environment}


def test_the_policy_and_a_partner_start_with_their_shares(workspace, model_folder, started):
    own = {"gpu_memory_utilization": 0.2}
    workspace.run("sample", with_a_teacher(model_folder, engine_args=own))
    assert started == [0.69, 0.2]


def test_so_does_a_judge_of_on_policy_training(workspace, roomy_model, started):
    judge = {"kind": "rubric", "rubric": "x", "model": str(roomy_model), "sampler": "vllm"}
    settings = {"rounds.count": 1, "sample.sampler": "vllm", "sample.per_task": 4}
    settings |= {"score.scorers.judge": judge | {"max_tokens": 1}, "score.max_failure_rate": 1}
    workspace.run("train", ONE_STEP_A_ROUND | settings | {"train.allow_no_signal": True})
    assert started == [0.43, 0.43]


def test_a_replica_gets_as_many_gpus_as_its_partner_needs(
    workspace, model_folder, started, monkeypatch
):
    monkeypatch.setattr(local, "visible_gpus", lambda: list("012"))
    settings = with_a_teacher(model_folder, tensor_parallel_size=2) | {"replicas.sample": 2}
    with pytest.raises(BadInputError, match="room for 1, not 2"):
        workspace.run("sample", settings)
