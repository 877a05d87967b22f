"""Handles artifacts that Driftline's first release stored. Planning uses it, so it avoids torch."""

import re
from collections.abc import Iterable
from dataclasses import replace

from driftline.models.policy import Policy
from driftline.store.artifacts import Artifact
from driftline.store.lookups import Lookups
from driftline.training.settings import TrainSpec

_EMBEDDINGS = re.compile("emb|wte")


def corrections(policy: Policy, spec: TrainSpec, lookups: Lookups) -> dict[str, bool]:
    """Extra fields for the train stage's key, so that only wrongly saved models are retrained."""
    config = policy.stored_config(lookups)
    targets = str(spec.lora.target_modules) if spec.lora else ""
    may_be_tied = config.get("tie_word_embeddings", True)  # older configs leave out the default
    needed = {
        "keeps_towers": bool(config.keys() & {"text_config", "vision_config", "audio_config"}),
        "unties_head": bool(may_be_tied and _EMBEDDINGS.search(targets)),
    }
    return {name: True for name, is_needed in needed.items() if is_needed}


def rounding_as_in(inputs: Iterable[Artifact], policy: Policy) -> Policy:
    """The policy, rounding frozen weights as its reference did, so that log-ratios start at 0."""
    details = (one.manifest.details for one in inputs if one.manifest.stage == "reference")
    is_old = any(found.get("bf16") and "rounding" not in found for found in details)
    return replace(policy, rounds_to_nearest=is_old)
