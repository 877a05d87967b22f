# Plain SFT of a 7B model on demonstrations, for 8 GPUs of 80 GB.
# It is the warm start that M-DPO and DMPO assume. Another recipe starts from its model with
# `policy: {model: sft-7b.yaml}`. It needs the [vllm] extra.
name: sft-7b

policy:
  model: Qwen/Qwen2.5-7B-Instruct
  max_context: 4096

tasks:
  source: {hub: nlile/hendrycks-MATH-benchmark, split: train}
  prompt: "{problem}\n\nReason step by step, and put your final answer in \\boxed{}."
  answer: "{answer}"
  demonstration: "{solution}"   # without this, the policy is sampled and imitates its successes
  skip_bad_rows: true   # a few of MATH's answers are empty
  holdout: {hub: HuggingFaceH4/MATH-500, split: test}
  validation: 0.02

replicas:
  sample: auto        # a copy of the policy on each GPU

sample:
  sampler: vllm
  environment: {kind: retry, max_turns: 3}
  max_tokens: 1024

train:
  method: sft
  batch_size: 64
  learning_rate: 5.0e-6
  launch: {processes: 8, strategy: fsdp}   # weights, gradients and AdamW are 122 GB in all

evaluate:
  temperature: 0      # greedy
