# RC-GRPO's first stage: SFT on successes, and on as many failures under a marker.
name: rc-grpo-sft
tasks:
  source: {generator: arithmetic, count: 32}
  holdout: 0.25
  validation: 0
  system: Be brief.
sample: {environment: single, per_task: 4, max_tokens: 32}
score:
  scorers: {correct: math}
rewrite: rc_grpo
train: {method: sft, learning_rate: 5.0e-5, batch_size: 8}
evaluate: {greedy: false}
