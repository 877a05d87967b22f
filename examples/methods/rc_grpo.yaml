# RC-GRPO's second stage, with M-DPO for GRPO: half of the rollouts are sampled under the marker.
name: rc-grpo
policy: {model: rc_grpo_sft.yaml}
tasks:
  source: {generator: arithmetic, count: 32}
  holdout: 0.25
  validation: 0
  system: Be brief.
sample: {environment: single, branching: rc_grpo, per_task: 4, max_tokens: 32}
score:
  scorers: {correct: math}
train: {method: mdpo, learning_rate: 1.0e-5, batch_size: 8}
evaluate: {greedy: false}
