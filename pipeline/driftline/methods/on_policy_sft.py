"""On-policy SFT (arXiv 2602.13407): SFT on the model's own successes, round after round."""

from driftline.methods.datasets.imitation import LiveSuccesses
from driftline.methods.sft import MeanNll


class OnPolicySft(MeanNll):
    """The authors' code averages the means of its micro-batches, and so depends on the split."""

    dataset = LiveSuccesses
    needs_plain_samples = True
    defaults = {"learning_rate": 1e-6, "batch_size": 256, "weight_decay": 0.01, "warmup": 0}
