# DMPO on one task of ScienceWorld, with its gold paths as the chosen sides.
# Needs driftline[scienceworld] and Java.
name: science-world
policy: {model: science_world_sft.yaml}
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
    max_instances: 4        # each is a Java process
    reuse_processes: true
  per_task: 1
  max_tokens: 16
pair: {rule: expert}
train: {method: dmpo, learning_rate: 5.0e-6, batch_size: 4, epochs: 1}
evaluate: {greedy: false}
