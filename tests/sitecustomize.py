"""Run at start-up by the interpreters that tests start, which have this folder on their path."""

import gc

# Most of them do little but import torch and transformers, of which collections take a fifth.
gc.set_threshold(100_000, 50, 100)
