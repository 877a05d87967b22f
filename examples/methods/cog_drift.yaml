# Cog-DRIFT: the tasks that the model never solves are also asked with choices, or as a cloze.
name: cog-drift
policy: {model: ibm-granite/granite-4.0-350m}
tasks:
  source: {generator: "parts.py:stock", options: {count: 12}}
  holdout: 0.3
  validation: 0
  system: Reply with the number alone.
sample: {environment: {kind: retry, max_turns: 1}, per_task: 8, max_tokens: 8}
variants:
  kind: cog_drift
  writer: {model: ibm-granite/granite-4.0-350m, max_tokens: 96, temperature: 1}
train: {method: sft, learning_rate: 1.0e-6, batch_size: 8, micro_batch_tokens: 1024}
evaluate: {greedy: false}
