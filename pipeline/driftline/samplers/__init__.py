"""Samplers: token ids in, token ids out."""

from typing import Annotated

from pydantic import SerializeAsAny

from driftline.plugins import by_kind
from driftline.samplers.base import Sampler

BUILT_IN = {
    "auto": "driftline.samplers.auto:AutoSampler",
    "vllm": "driftline.samplers.vllm:VllmSampler",
    "server": "driftline.samplers.server:ServerSampler",
    "transformers": "driftline.samplers.embedded:EmbeddedSampler",
}

AnySampler = Annotated[SerializeAsAny[Sampler], by_kind(Sampler, BUILT_IN)]
