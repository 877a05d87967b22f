# M-KTO (arXiv 2409.02392) on a 7B model that reasons with Python, at the paper's settings.
# It needs an NVIDIA GPU, the [vllm] extra and bubblewrap. The prompts are our own wording.
name: mkto-7b

policy:
  # The method assumes a model that already uses the tool. To teach one, train `method: sft` on
  # tasks.demonstration in another recipe, and name that recipe's file here.
  model: Qwen/Qwen2.5-Math-7B-Instruct
  max_context: 4096

tasks:
  source: {hub: nlile/hendrycks-MATH-benchmark, split: train}   # the paper has 60,000 prompts
  prompt: "{problem}\n\nPut your final answer in \\boxed{}."
  answer: "{answer}"
  holdout: {hub: HuggingFaceH4/MATH-500, split: test}
  validation: 0.02

sample:
  sampler: vllm
  environment:
    kind: python
    max_turns: 6
    verifier: {kind: math, extract: [box]}
  per_task: 20
  max_tokens: 512

rounds:
  count: 3
  tasks: disjoint
  previous: 10        # further rollouts for each task, from the model that sampled the round before

pair:
  rule: random        # one winner against one loser
  max_length: 2048
  labels: pairs       # each pair gives one desirable and one undesirable trajectory

train:
  method: mkto
  beta: 0.1
  desirable_weight: 1
  undesirable_weight: 1
  batch_size: 32      # labelled trajectories
  learning_rate: 2.0e-7
  warmup: 40
  validate_every: 50
  keep_best: true
  trl: {lr_scheduler_type: cosine}
  # In full, training holds about 122 GB. Shard that over every GPU:
  # launch: {processes: auto, strategy: fsdp}
  # Or train an adapter, with a higher learning rate:
  # lora: {rank: 16}

evaluate:
  temperature: 0      # greedy
