"""Divides a GPU's memory among the models that a job runs side by side."""

from typing import Literal

from driftline.core.errors import BadInputError
from driftline.environments import Environment
from driftline.environments.partners.base import partner_of
from driftline.models.samplers import Sampler
from driftline.scorers.base import Scorer
from driftline.scorers.judges.settings import ChatModel

Role = Literal["policy", "partner", "scorer", "trainer"]

_USABLE = 0.92
"""The default of vLLM 0.32. Later ones take a little more when they are given no share."""
_FURTHER_PROCESS = 0.03
"""Left free for the CUDA context of each further model."""
_AWAKE_BESIDE_TRAINER = 0.3


def gpu_shares(
    sampler: Sampler | None = None,
    environment: Environment | None = None,
    scorer: Scorer | None = None,
    *,
    trainer_keeps: float | None = None,
) -> dict[Role, float]:
    """The share of a GPU's whole memory that each model of one job gets, by its role.

    Sampling runs a `sampler` and an `environment`, scoring a `scorer`, and on-policy training all
    three. For that, `trainer_keeps` is the share that the trainer cannot free while the policy
    samples. A model that is served elsewhere has no entry. A share that the recipe sets stands,
    and the other models divide the rest equally. Only vLLM is held to its share.
    """
    asked: dict[Role, float | None] = {}
    if sampler and sampler.loads_weights:
        asked["policy"] = sampler.gpu_share
    if (partner := partner_of(environment)) and partner.gpus:
        asked["partner"] = partner.sampler.gpu_share
    if scorer and scorer.gpus_per_replica:
        asked["scorer"] = scorer.sampler.gpu_share if isinstance(scorer, ChatModel) else None
    if trainer_keeps is None:
        return _divide(asked, _usable(len(asked)))

    assert sampler
    usable = _usable(len(asked) + 1)
    if not sampler.frees_gpu_to_train:
        asked["policy"] = sampler.gpu_share or _AWAKE_BESIDE_TRAINER
        return _divide(asked | {"trainer": None}, usable)
    shares = _divide(asked, usable - trainer_keeps)
    others = sum(share for role, share in shares.items() if role != "policy")
    return shares | {"trainer": round(usable - others, 3)}


def _usable(models: int) -> float:
    return _USABLE - _FURTHER_PROCESS * (models - 1)


def _divide(asked: dict[Role, float | None], usable: float) -> dict[Role, float]:
    fixed = {role: share for role, share in asked.items() if share}
    taken, others = round(sum(fixed.values()), 3), len(asked) - len(fixed)
    if taken > 1 or (others and taken >= round(usable, 3)):
        listed = " and ".join(f"{share:g} for the {role}" for role, share in fixed.items())
        raise BadInputError(
            f"The {' and the '.join(asked)} share a GPU, and cannot with {listed}. Lower "
            "gpu_memory_utilization in the sampler's engine_args, or leave it out."
        )
    return {role: share or round((usable - taken) / others, 3) for role, share in asked.items()}
