name: letters
policy:
  model: model
tasks:
  source: tasks.jsonl
  holdout: 0.2
  validation: 0.2
sample:
  environment:
    max_turns: 2
    verifier: exact
  per_task: 4
  max_tokens: 3
train:
  learning_rate: 0.002
  batch_size: 16
  precision: float32
evaluate:
  greedy: false
