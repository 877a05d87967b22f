name: letters
policy: {model: model}
tasks: {source: tasks.jsonl, holdout: 0.2, validation: 0.2}
sample:
  environment: {max_turns: 2, verifier: exact}
  per_task: 4
  max_tokens: 3
train: {learning_rate: 2.0e-3, batch_size: 16, precision: float32}
evaluate: {greedy: false}
retrain: {min_gain: -2, min_tasks: 1, max_length_ratio: null, max_cut_off_rise: null}
