# An OpenEnv server. Needs driftline[openenv], and `python dial.py 8000` running in an environment
# that has OpenEnv itself.
name: openenv
policy: {model: ibm-granite/granite-4.0-350m}
tasks:
  source: {generator: seeds, count: 8}
  holdout: {generator: seeds, start: 1000, count: 4}
  validation: 0
  system: You turn a dial. Reply with the single word "up" or "down".
sample:
  environment:
    kind: openenv
    url: http://127.0.0.1:8000
    max_turns: 5
    max_instances: 8    # as many sessions as the server admits
  per_task: 4
  max_tokens: 8
train: {method: dmpo}
