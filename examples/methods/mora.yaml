# After MORA: prompts whose replies differ in one goal alone are rewritten, and a reply is preferred
# only if it is as good in both goals.
name: mora
tasks:
  source: {generator: arithmetic, count: 32}
  holdout: 0.25
  validation: 0
sample: {environment: single, per_task: 4, max_tokens: 32}
score:
  scorers: {correct: math, brief: "parts.py:brevity"}
variants:
  kind: mora
  writer: {model: ibm-granite/granite-4.0-350m, max_tokens: 64}
  attempts: 4
  goals: {correct: giving the right number, brief: being brief}
train: {method: mdpo, learning_rate: 1.0e-5, batch_size: 8}
evaluate: {greedy: false}
