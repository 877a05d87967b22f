"""Runs a sequence classifier on dialogues, in batches of similar length."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from driftline.core.errors import BadInputError, suggest
from driftline.core.records import Message, ToolSchema, Verdict
from driftline.models.chat import NO_LIMIT, Chat
from driftline.models.loading import best_device, sampling_dtype
from driftline.models.policy import Policy
from driftline.training.forward import pad

Dialogue = tuple[Sequence[Message], Sequence[ToolSchema]]
_Inputs = dict[str, list[int]]


class Classifier:
    def __init__(self, policy: Policy, label: str | None, usage: Counter[str]) -> None:
        dtype = getattr(torch, sampling_dtype(policy))
        model, report = policy.load(
            AutoModelForSequenceClassification, dtype=dtype, output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
            raise BadInputError(
                f"{policy.setting}: {policy.spec.model} lacks {missing[0]}, so its scores would be "
                "noise. Name a trained sequence classifier."
            )
        self._model = model.to(best_device()).eval()
        self._tokenizer, self._usage = policy.load(AutoTokenizer), usage
        self._chat = Chat(self._tokenizer, policy.spec) if self._tokenizer.chat_template else None
        config = model.config.get_text_config()
        limits = (getattr(config, "max_position_embeddings", None), policy.spec.max_context)
        own = None if self._chat else self._tokenizer.model_max_length
        self._limit = min(filter(None, (*limits, own, NO_LIMIT)))
        self._padding: int | None = getattr(config, "pad_token_id", None)
        names = [model.config.id2label[index] for index in range(model.config.num_labels)]
        if label not in names and (label is not None or len(names) > 2):
            hint = suggest(label or "", names)
            raise BadInputError(f"Set the reward_model scorer's label to the good class. {hint}")
        self._label = names.index(label) if label else len(names) - 1

    def rate(self, dialogues: Sequence[Dialogue], batch_tokens: int) -> list[Verdict]:
        """Scores each dialogue. One that is too long fails, as truncation would cut the reply."""
        inputs = [self._encode(*dialogue) for dialogue in dialogues]
        lengths = [len(one["input_ids"]) for one in inputs]
        too_long = "it has {} tokens, and the model reads {}"
        verdicts = [Verdict(None, "error", detail=too_long.format(n, self._limit)) for n in lengths]
        fitting = [place for place, length in enumerate(lengths) if length <= self._limit]
        # Without a padding id, a decoder cannot find the last token of each row.
        for batch in _batches(fitting, lengths, 0 if self._padding is None else batch_tokens):
            for place, value in zip(batch, self._forward([inputs[i] for i in batch]), strict=True):
                broken = Verdict(None, "error", detail=f"the model gave {value}")
                verdicts[place] = Verdict(value) if math.isfinite(value) else broken
            self._usage.update(calls=len(batch), prompt_tokens=sum(lengths[i] for i in batch))
        return verdicts

    def _encode(self, messages: Sequence[Message], tools: Sequence[ToolSchema]) -> _Inputs:
        if self._chat:
            return {"input_ids": self._chat.encode(self._chat.render_finished(messages, tools))}
        *context, reply = (message["content"] for message in messages)
        options = {"split_special_tokens": True, "return_attention_mask": False, "verbose": False}
        return dict(self._tokenizer("\n\n".join(context), reply, **options))

    @torch.inference_mode()
    def _forward(self, rows: list[_Inputs]) -> list[float]:
        """Each row's logit, or if the model has several classes, the log-odds of the label."""
        rows = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in rows]
        fill, device = {"input_ids": self._padding or 0}, self._model.device
        batch = {key: pad([row[key] for row in rows], fill.get(key, 0), device) for key in rows[0]}
        logits = self._model(**batch).logits.float()
        values = logits[:, self._label].clone()
        if logits.shape[1] > 1:
            logits[:, self._label] = -math.inf
            values -= logits.logsumexp(-1)
        return list(values.tolist())


def _batches(places: list[int], lengths: list[int], budget: int) -> Iterator[list[int]]:
    places = sorted(places, key=lengths.__getitem__, reverse=True)
    while places:
        size = max(1, budget // lengths[places[0]])
        yield places[:size]
        del places[:size]
