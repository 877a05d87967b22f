# DRIFT (arXiv 2605.31455) on a 7B model, for 8 GPUs of 80 GB.
# It has the settings of the authors' launch scripts, and needs the [vllm] extra. The prompt and the
# feedback are our own wording. drift-7b-lora is the same for a single GPU.
name: drift-7b
seed: 0

policy:
  model: Qwen/Qwen2.5-7B-Instruct
  max_context: 4096

tasks:
  # The authors take 1,800 MATH-type prompts from MetaMathQA. These are 1,800 from MATH itself,
  # which has a column that the math verifier can read.
  source: {hub: nlile/hendrycks-MATH-benchmark, split: train}
  limit: 1800
  prompt: "{problem}\n\nReason step by step, and put your final answer in \\boxed{}."
  answer: "{answer}"
  skip_bad_rows: true   # a few of MATH's answers are empty
  holdout: {hub: HuggingFaceH4/MATH-500, split: test}
  validation: 0.05

replicas:
  sample: auto        # a copy of the policy on each GPU

sample:
  sampler:
    kind: vllm
    tensor_parallel_size: 1   # the GPUs to spread the model over
  environment:
    kind: retry
    max_turns: 5
    verifier: {kind: math}
  per_task: 16
  max_tokens: 512
  temperature: 1.0
  top_p: 1.0

score:
  scorers:
    correct: {kind: math}

reward:
  gamma: 0.9
  repeat_penalty: 0.5
  format_penalty: 0.1

weigh:
  beta: 0.1

train:
  method: drift
  epochs: 1
  batch_size: 128
  learning_rate: 5.0e-6       # constant after the warm-up
  warmup: 0.1
  weight_decay: 0.1
  max_grad_norm: 1.0
  launch: {processes: 8, strategy: fsdp}   # weights, gradients and AdamW are 122 GB in all

evaluate:
  temperature: 0              # greedy
