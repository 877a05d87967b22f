"""Samplers: token ids in, token ids out."""

from typing import Annotated

from pydantic import SerializeAsAny

from driftline.core.plugins import by_kind
from driftline.models.samplers.base import Sampler

BUILT_IN = {
    "auto": "driftline.models.samplers.auto:AutoSampler",
    "vllm": "driftline.models.samplers.vllm:VllmSampler",
    "server": "driftline.models.samplers.server:ServerSampler",
    "transformers": "driftline.models.samplers.embedded:EmbeddedSampler",
}

AnySampler = Annotated[SerializeAsAny[Sampler], by_kind(Sampler, BUILT_IN)]
