# A served model solves word problems with a calculator, and a smaller one imitates its successes.
# Start the teacher first:
#   vllm serve ibm-granite/granite-4.0-350m --enable-auto-tool-choice --tool-call-parser hermes
name: teacher
policy: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
tasks:
  source: {generator: word_problems, count: 160, seed: 0}
  holdout: {generator: word_problems, count: 100, seed: 2}
  validation: 0
  system: Do all arithmetic with the calculator, then answer with the number.
sample:
  sampler: {kind: chat, base_url: "http://127.0.0.1:8000/v1", model: ibm-granite/granite-4.0-350m}
  environment:
    kind: tools
    functions: [../pipeline/driftline/recipes/calculator.py:calculate]
    max_turns: 3
    sandbox: {isolation: process}
  per_task: 1
  temperature: 0.7
  max_tokens: 120
train: {method: sft, learning_rate: 1.0e-4, batch_size: 8, epochs: 2}
evaluate: {greedy: false}
