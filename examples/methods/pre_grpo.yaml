# After PRE-GRPO: a dialogue's return is its best draft, less what it loses afterwards and its turns.
name: pre-grpo
tasks:
  source: {generator: arithmetic, count: 32}
  holdout: 0.25
  validation: 0
sample: {per_task: 4, max_tokens: 24}
score:
  scorers: {correct: math, closeness: "parts.py:closeness"}
reward:
  terms: {closeness: {turns: peak}}
weigh: {scorer: correct}
train: {method: drift, learning_rate: 5.0e-5, batch_size: 32}
evaluate: {greedy: false}
