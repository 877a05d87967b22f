# TraceCodegen: right programs are imitated, and wrong ones as far as they follow a right one.
name: trace-codegen
policy: {model: ibm-granite/granite-4.0-350m}
tasks:
  source: {generator: "parts.py:stock", options: {count: 12}}
  holdout: 0.3
  validation: 0
  system: Reply with only a short Python program of plain assignments, which ends by setting `answer`.
sample: {environment: single, per_task: 4, max_tokens: 80, temperature: 0.8}
score:
  scorers: {trace: program_trace}
rewrite: trace_codegen
train: {method: sft, learning_rate: 1.0e-6, batch_size: 8, micro_batch_tokens: 1024}
evaluate: {greedy: false}
