# DMPO (arXiv 2406.14868) on a 7B model, for 8 GPUs of 80 GB.
# It has the settings of the authors' code, and needs the [vllm] extra. The paper's agent benchmarks
# are not built in, so the tasks are MATH and its worked solutions are the expert.
name: dmpo-7b

policy:
  # The paper starts from a model that was fine-tuned on the expert. For that, run
  # `driftline init sft-7b` and write `model: sft-7b.yaml` here.
  model: Qwen/Qwen2.5-7B-Instruct
  max_context: 4096

tasks:
  source: {hub: nlile/hendrycks-MATH-benchmark, split: train}
  prompt: "{problem}\n\nReason step by step, and put your final answer in \\boxed{}."
  answer: "{answer}"
  demonstration: "{solution}"   # a column of text, or of whole dialogues
  skip_bad_rows: true   # a few of MATH's answers are empty
  holdout: {hub: HuggingFaceH4/MATH-500, split: test}
  validation: 0.02

replicas:
  sample: auto        # a copy of the policy on each GPU

sample:
  sampler: vllm
  environment: {kind: retry, max_turns: 3}
  per_task: 1         # one greedy rollout meets the expert
  temperature: 0
  max_tokens: 1024

pair:
  rule: expert

train:
  method: dmpo
  beta: 0.1
  gamma: 0.7          # lower suits noisy losers, and higher suits clean ones
  epochs: 3
  batch_size: 32      # pairs
  learning_rate: 1.0e-6
  warmup: 0.1
  launch: {processes: 8, strategy: fsdp}   # weights, gradients and AdamW are 122 GB in all
