# A small model learns to answer arithmetic briefly and to stop, in minutes on two CPU cores.
# Run it with `driftline run quickstart.yaml`. Any setting can be changed with `--set a.b=value`.
name: quickstart
seed: 0

policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct   # a Hub name or a folder

tasks:
  # Your own tasks go here: a file, a glob or a Hub data set, such as `source: tasks.jsonl`.
  source: {generator: arithmetic, count: 200, largest: 15}
  system: Answer briefly.
  # Columns with usual names are found by themselves. Otherwise give templates:
  # prompt: "{Body} {Question}"
  # answer: "{Answer}"
  holdout: 0.72       # large, since these tasks are free and the comparison should be tight
  validation: 0.05

sample:
  environment:
    kind: retry       # a wrong answer gets fixed feedback and another turn
    max_turns: 3
    verifier: {kind: math}
  sampler:
    kind: auto        # vLLM on a GPU, and transformers elsewhere
    concurrency: 128  # dialogues at once. These are short, so the cache stays small
  per_task: 8
  max_tokens: 16      # for each turn; a reply that is cut off is never a success
  temperature: 1.0
  tasks_per_shard: 16 # a killed run loses only its unfinished shards

score:
  scorers:
    correct: {kind: math}

weigh:
  gamma: 0.9          # a success counts this much less for each turn that it took
  beta: 0.1           # lower favours a task's best rollouts more sharply; `auto` picks one
  drop_unsolved: true # or the rambling replies to tasks that no rollout solved are trained on too

train:
  method: drift
  learning_rate: 5.0e-5
  batch_size: 32      # trajectories in an optimiser step
  trl:                # any further arguments of TRL's SFTConfig
    lr_scheduler_type: linear   # at a constant rate, so short a run hangs on its last few tasks

# `--set train.method=mdpo`, or `driftline compare quickstart.yaml`, trains another method, with its
# settings below in place of those above.
methods:
  mdpo:
    pair: &pairs
      per_task: 2
      capped_losers: true   # running into the cap is how most rollouts fail here
    train: {learning_rate: 2.0e-5, batch_size: 6}
  dmpo:
    pair: *pairs
    train: {learning_rate: 2.0e-5, batch_size: 6, epochs: 1}
  mkto:
    pair: *pairs
    train: {learning_rate: 2.0e-5, batch_size: 12}
  on_policy_sft:
    rounds: 4               # each on a quarter of the tasks
    train: {learning_rate: 2.0e-5, batch_size: 104}   # one step a round
  sft:
    train: {learning_rate: 2.0e-5, batch_size: 12}
  awr:
    credit: {rule: {kind: trloo, gamma: 0.9}, beta: 0.25, drop_unsolved: true}
    train: {learning_rate: 2.0e-5, batch_size: 24}        # turns
  rise:                     # this and refuel sample anew, for about as many tokens as the others
    sample: {per_task: 2, branching: {kind: best_of_n, candidates: [1, 8]}}
    train: {learning_rate: 2.0e-5, batch_size: 12}
  refuel:
    sample: {per_task: 6}
    pair: {capped_losers: true}
    train: {learning_rate: 2.0e-5, batch_size: 24, eta: 10}
  simpo:
    pair: *pairs
    train: {learning_rate: 2.0e-5, batch_size: 6}
  ipo:
    pair: *pairs
    train: {learning_rate: 2.0e-5, batch_size: 6}
  oapl:
    group: {drop_uniform: true}   # a task whose rollouts all fail, or all succeed, teaches little
    train: {learning_rate: 2.0e-5, batch_size: 24, beta: 0.1}   # the default beta suits long replies
  nft:
    train: {learning_rate: 2.0e-5, batch_size: 24}
