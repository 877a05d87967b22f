# A 350M model learns to solve word problems with a calculator, which it calls in its own format.
# It needs 12 GB of memory, and under an hour on two CPU cores: `make calculator`, or
# `driftline run calculator.yaml`.
name: calculator
seed: 0

policy:
  model: ibm-granite/granite-4.0-350m

tasks:
  # Each of these three may be a file with the columns `question` and `answer`.
  source: {generator: word_problems, count: 1000, seed: 0}
  validation: {generator: word_problems, count: 8, seed: 1}
  holdout: {generator: word_problems, count: 200, seed: 2}
  limit: 160          # rows of `source` to use. Time grows with it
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

pair:
  per_task: 2

train:
  method: mdpo
  learning_rate: 1.0e-6   # this model is sensitive: at 5e-6 without nll_coef, its tool calls collapse
  batch_size: 12          # pairs in an optimiser step
  trl: {lr_scheduler_type: linear}

evaluate:
  greedy: false           # true also plays the holdout greedily, which takes as long again

# Each method's own settings, which amend those above. `--set train.method=dmpo` trains another on
# the same sample, and `driftline compare calculator.yaml` several.
methods:
  mdpo:
    train: {nll_coef: 1}  # an SFT term, which holds up the chosen replies
  dmpo:
    train: {learning_rate: 5.0e-7, epochs: 1}
  mkto:
    train: {batch_size: 24}
  drift:                  # for comparison: it never trains the call, and the model stops calling
    weigh: {drop_unsolved: true}
    train: {batch_size: 40}
  sft:
    train: {batch_size: 24}
  on_policy_sft:
    rounds: 4
    train: {batch_size: 24}
  simpo:
    train: {learning_rate: 5.0e-7}
  ipo:
    train: {learning_rate: 5.0e-7}
  oapl:
    group: {drop_uniform: true}
    train: {batch_size: 40, beta: 0.1}
  nft:
    train: {batch_size: 40}
