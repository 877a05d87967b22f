# SWEET-RL: the critic ranks candidates for each turn, and DPO prefers the better half.
name: sweet-rl
tasks:
  source: {generator: arithmetic, count: 32}
  holdout: 0.25
  validation: 0
  system: Be brief.
sample:
  environment: {kind: retry, max_turns: 2}
  branching: {per_turn: 4}
  per_task: 1
  max_tokens: 24
score:
  scorers:
    correct: math
    critic: {kind: critic, recipe: sweet_critic.yaml}
train: {method: sweet_rl, learning_rate: 1.0e-5, batch_size: 8}
evaluate: {greedy: false}
