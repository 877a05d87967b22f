# SWEET-RL's critic, which sweet_rl.yaml has trained. It sees each task's answer.
name: sweet-critic
tasks:
  source: {generator: arithmetic, count: 32}
  holdout: 0.25
  validation: 0
  system: Be brief.
sample: {per_task: 4, max_tokens: 24}
pair: {capped_losers: true}
train: {method: sweet_critic, hidden: "{answer}", learning_rate: 1.0e-5, batch_size: 4}
