# GTPO: each turn is weighted by its return, and code like that of a right answer earns a part.
name: gtpo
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
  per_task: 4
  max_tokens: 80
score:
  scorers: {correct: math, gtpo: gtpo}
credit: {rule: gtpo, weights: filter}
train: {method: awr, learning_rate: 1.0e-6, batch_size: 16, micro_batch_tokens: 1024}
evaluate: {greedy: false}
