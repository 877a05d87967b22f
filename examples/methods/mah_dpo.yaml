# MAH-DPO: one head learns to be right and one to be brief, and the saved model has their mix.
name: mah-dpo
tasks:
  source: {generator: arithmetic, count: 32}
  holdout: 0.25
  validation: 0
sample: {environment: single, per_task: 4, max_tokens: 32}
score:
  scorers: {correct: math, brief: "parts.py:brevity"}
train: {method: mah_dpo, mix: {correct: 2, brief: 1}, learning_rate: 1.0e-5, batch_size: 8}
evaluate: {greedy: false}
