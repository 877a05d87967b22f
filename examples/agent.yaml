# Your own agent loop, with the policy behind an OpenAI-compatible address.
name: agent
policy: {model: ibm-granite/granite-4.0-350m}
tasks:
  source: {generator: word_problems, count: 6}
  holdout: {generator: word_problems, count: 4, seed: 1}
  validation: 0
sample:
  environment:
    kind: agent
    command: [python, plain_agent.py]    # or sdk_agent.py, which needs openai-agents
    max_turns: 4
  per_task: 2
  max_tokens: 128
train: {method: mdpo}
