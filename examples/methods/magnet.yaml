# Magnet: a rollout that was told the gold calls is preferred to one that was told the model's own
# mistake. Neither hint is trained on.
name: magnet
policy: {model: ibm-granite/granite-4.0-350m}
tasks:
  source: {generator: "parts.py:stock", options: {count: 12}}
  holdout: 0.3
  validation: 0
  system: Do all arithmetic with the calculator, then answer with the number.
sample:
  environment:
    kind: tools
    functions: [../../pipeline/driftline/recipes/calculator.py:calculate]
    max_turns: 3
    sandbox: {isolation: process}
  per_task: 3
  max_tokens: 80
score:
  scorers: {calls: tool_match}
train: {method: magnet, learning_rate: 1.0e-6, batch_size: 4, micro_batch_tokens: 1024}
evaluate: {greedy: false}
