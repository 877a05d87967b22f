# DRIFT (arXiv 2605.31455) on a 7B model through QLoRA, for 1 GPU of 24 GB.
# It is drift-7b-lora with the frozen weights in 4 bits while it trains. It needs the [vllm] and
# [qlora] extras, and about 40 GB of main memory to merge the adapter.
name: drift-7b-qlora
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
  learning_rate: 5.0e-5       # ten times that of full training, as is usual for an adapter
  warmup: 0.1
  weight_decay: 0.1
  max_grad_norm: 1.0
  lora: {rank: 16, alpha: 32, quantize: 4bit}   # sampling and the saved model keep all bits

evaluate:
  temperature: 0              # greedy
