"""Embeds texts with an encoder, such as those of Sentence Transformers."""

from collections import Counter

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from driftline.models.loading import best_device
from driftline.models.policy import Policy


class Encoder:
    def __init__(self, policy: Policy, usage: Counter[str]) -> None:
        self._model = policy.load(AutoModel, dtype=torch.float32).to(best_device()).eval()
        self._tokenizer, self._usage = policy.load(AutoTokenizer), usage
        limits = self._tokenizer.model_max_length, self._model.config.max_position_embeddings
        self._limit = min(filter(None, (*limits, policy.spec.max_context)))

    @torch.inference_mode()
    def embed(self, text: str) -> np.ndarray:
        """The mean of the tokens' states, of length 1. A long text is read in parts."""
        options = {"truncation": True, "return_overflowing_tokens": True}
        parts = self._tokenizer([text], max_length=self._limit, **options)["input_ids"]
        self._usage.update(calls=1, prompt_tokens=sum(map(len, parts)))
        rows = (torch.tensor([ids], device=self._model.device) for ids in parts)
        total = torch.cat([self._model(row).last_hidden_state[0] for row in rows]).sum(dim=0)
        return torch.nn.functional.normalize(total, dim=0).cpu().numpy()
