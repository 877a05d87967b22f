# A TextArena game for one player, by its registered id. Needs driftline[textarena].
name: textarena
policy: {model: ibm-granite/granite-4.0-350m}
tasks:
  source: {generator: seeds, count: 8}
  holdout: {generator: seeds, start: 1000, count: 4}
  validation: 0
  system: Reply with your guess alone, in square brackets.
sample:
  environment: {kind: gym, id: GuessTheNumber-v0, options: {max_number: 10, max_turns: 4}}
  per_task: 4
  max_tokens: 32
train: {method: dmpo}
