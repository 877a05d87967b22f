# Plain SFT on demonstrations: the warm start that M-DPO and DMPO assume. Another recipe starts from
# its model with `policy: {model: sft-7b.yaml}`. It needs an NVIDIA GPU and the [vllm] extra.
name: sft-7b

policy:
  model: Qwen/Qwen2.5-7B-Instruct
  max_context: 4096

tasks:
  source: {hub: nlile/hendrycks-MATH-benchmark, split: train}
  prompt: "{problem}\n\nReason step by step, and put your final answer in \\boxed{}."
  answer: "{answer}"
  demonstration: "{solution}"   # without this, the policy is sampled and imitates its successes
  holdout: {hub: HuggingFaceH4/MATH-500, split: test}
  validation: 0.02

sample:
  sampler: vllm
  environment: {kind: retry, max_turns: 3}
  max_tokens: 1024

train:
  method: sft
  batch_size: 64
  learning_rate: 5.0e-6
  # In full, training holds about 122 GB. Shard that over every GPU:
  # launch: {processes: auto, strategy: fsdp}
  # Or train an adapter, with a higher learning rate:
  # lora: {rank: 16}

evaluate:
  temperature: 0      # greedy
