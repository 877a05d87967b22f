# The warm start of science_world.yaml: SFT on the gold paths.
name: science-world-sft
policy: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
tasks:
  source:
    generator: science_world.py:tasks
    options: {name: lifespan-longest-lived, part: train, count: 40}
  holdout:
    generator: science_world.py:tasks
    options: {name: lifespan-longest-lived, part: test, count: 24}
  validation: 0
  system: Reply with one action.
  demonstration: "{gold}"
sample:
  environment:
    kind: gym
    make: science_world.py:Game
    max_turns: 8
    max_instances: 4
    reuse_processes: true
  max_tokens: 16
train: {method: sft, learning_rate: 1.0e-4, batch_size: 4}
