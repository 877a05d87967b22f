# The warm start of guess.yaml: the model learns to reply with a number in the range, from
# demonstrations that ignore every hint.
name: guess-warm-start

policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct

tasks:
  source: {generator: "guess.py:tasks", options: {part: train}}
  validation: {generator: "guess.py:tasks", options: {part: validation}}
  holdout: {generator: "guess.py:tasks", options: {part: holdout}}
  system: Play.
  demonstration: "{blind}"

sample:
  environment: {kind: gym, make: "guess.py:Game", max_turns: 3}
  max_tokens: 6

train:
  method: sft
  learning_rate: 1.0e-4
  batch_size: 16
  trl: {lr_scheduler_type: linear}
