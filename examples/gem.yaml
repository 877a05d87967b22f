# A GEM game, by its registered id. Needs driftline[gem].
name: gem
policy: {model: ibm-granite/granite-4.0-350m}
tasks:
  source: {generator: seeds, count: 8}
  holdout: {generator: seeds, start: 1000, count: 4}
  validation: 0
  system: Reply with your guess alone, as in \boxed{{5}}.
sample:
  environment: {kind: gym, id: "game:GuessTheNumber-v0-easy"}
  per_task: 4
  max_tokens: 32
train: {method: dmpo}
