"""On-policy SFT on a random model, and which weights sampled a stored round."""

import torch
from transformers import AutoModelForCausalLM

from driftline import Verdict, Verifier
from driftline.core.records import replay
from driftline.store.rows import read_trajectories
from support.models import reference_logprobs

ONE_STEP_A_ROUND = {
    "train.method": "on_policy_sft",
    "train.warmup": 0,
    "train.batch_size": 999,
    "rounds.count": 3,
    "rounds.tasks": "same",
    "sample.per_task": 16,
    "sample.max_tokens": 12,
    "sample.environment": {"max_turns": 1, "verifier": "support.on_policy:Anything"},
}


class Anything(Verifier):
    """Rewards every reply that stops, which is all that a random model can do."""

    def verify(self, task, reply):
        return Verdict(0.25)


@torch.no_grad()
def largest_gap(trained, round_number, model_folder):
    """Between a round's stored log-probabilities and those of the model in a folder."""
    model, gaps = AutoModelForCausalLM.from_pretrained(model_folder), []
    for trajectory in read_trajectories(trained.shards("trajectories")[round_number - 1])[:40]:
        [turn] = trajectory.turns
        plain = reference_logprobs(model, replay([turn]).ids)[-len(turn.token_ids) :]
        gaps.append((plain - torch.tensor(turn.logprobs)).abs().max().item())
    return max(gaps)
