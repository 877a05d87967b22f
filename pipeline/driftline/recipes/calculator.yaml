# A 350M model learns to solve word problems with a calculator, which it calls in its own format.
# It takes under an hour on two CPU cores: `make calculator`, or `driftline run calculator.yaml`.
name: calculator
seed: 0

policy:
  model: ibm-granite/granite-4.0-350m

tasks:
  # Each of these three may be a file with the columns `question` and `answer`.
  source: {generator: word_problems, count: 1000, seed: 0}
  validation: {generator: word_problems, count: 8, seed: 1}
  holdout: {generator: word_problems, count: 200, seed: 2}
  limit: 96           # rows of `source` to use. Time grows with it
  system: Do all arithmetic with the calculator, then answer with the number.

sample:
  environment:
    kind: tools
    functions: [calculator.py:calculate]
    max_turns: 3      # calls and the final answer together
    sandbox: {isolation: process}   # enough for this tool, which runs nothing that the model writes
  per_task: 5
  max_tokens: 160     # for each turn

score:
  scorers:
    correct: {kind: math}

train:
  method: sft
