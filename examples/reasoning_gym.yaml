# Tasks and their verifier from Reasoning Gym. Needs driftline[reasoning_gym] and bubblewrap.
name: reasoning-gym
policy: {model: ibm-granite/granite-4.0-350m}
tasks:
  source: &sums
    {generator: reasoning_gym, dataset: chain_sum, count: 8, options: {max_terms: 3, max_digits: 2}}
  holdout: {<<: *sums, seed: 1, count: 4}
  validation: 0
  system: 'Work it out in one sentence, then end with a line such as "Answer: 12".'
sample:
  environment: {kind: retry, max_turns: 2}
  per_task: 4
  max_tokens: 96
