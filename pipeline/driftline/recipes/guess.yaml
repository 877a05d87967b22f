# A small model learns to use feedback: it finds a number from "higher" and "lower", which no
# demonstration has shown it. Run it on two CPU cores, in about 25 minutes, with `make guess`.
name: guess

policy:
  model: guess-warm-start.yaml   # trained first, if need be

tasks:
  source: {generator: "guess.py:tasks", options: {part: train}}
  validation: {generator: "guess.py:tasks", options: {part: validation}}
  holdout: {generator: "guess.py:tasks", options: {part: holdout}}
  system: Play.

sample:
  environment:
    kind: gym
    make: guess.py:Game
    max_turns: 3
    max_instances: 128
    reuse_processes: true   # the game leaves nothing behind in its process
  sampler: {kind: auto, concurrency: 128}
  per_task: 6
  max_tokens: 6

weigh: {drop_unsolved: true}

train:
  method: drift
  learning_rate: 1.0e-4
  batch_size: 32
  epochs: 2
  trl: {lr_scheduler_type: linear}

evaluate:
  per_task: 4
  greedy: false

# For comparison, with `--set train.method=awr` and so on. Those that also train on failures have
# one epoch, since an epoch takes them longer.
methods:
  awr:
    credit: {rule: {kind: trloo, gamma: 0.9}, beta: 0.25, drop_unsolved: true}
    train: {batch_size: 48, epochs: 1}   # turns
  sft:
    train: {batch_size: 16}
  nft:                      # learns nothing, and harms the model at the rate above
    train: {learning_rate: 2.0e-5, epochs: 1}
  on_policy_sft:
    rounds: 4
    train: {epochs: 1}
  mdpo:                     # learns nothing here
    pair: &pairs {per_task: 2}
    train: {batch_size: 16, epochs: 1, nll_coef: 1}
  dmpo:                     # harms the model
    pair: *pairs
    train: {learning_rate: 2.0e-5, batch_size: 16, epochs: 1}
