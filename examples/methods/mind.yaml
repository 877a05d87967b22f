# MinD: rambling solutions are split into attempts, which are imitated up to the first right one.
name: mind
tasks:
  source: {generator: "parts.py:stock", options: {count: 12}}
  holdout: 0.3
  validation: 0
  demonstration: "{ramble}"
sample: {max_tokens: 48}
rewrite:
  kind: mind
  writer: {model: ibm-granite/granite-4.0-350m, max_tokens: 16}
train: {method: sft, learning_rate: 5.0e-5, batch_size: 4}
evaluate: {greedy: false}
