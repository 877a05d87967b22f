# On-policy SFT (arXiv 2602.13407) shortens a 1.5B reasoning model's replies, for 1 GPU of 80 GB.
# It has the settings of the authors' code, and needs the [vllm] extra. vLLM and the trainer have
# the GPU in turn.
name: on-policy-sft-1.5b

policy:
  model: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
  max_context: 32768

tasks:
  source: {hub: nlile/hendrycks-MATH-benchmark, split: train}
  limit: 7500
  prompt: "{problem}\n\nReason step by step, and put your final answer in \\boxed{}."
  answer: "{answer}"
  skip_bad_rows: true   # a few of MATH's answers are empty
  holdout: {hub: HuggingFaceH4/MATH-500, split: test}
  validation: 0.02

sample:
  sampler: vllm
  environment:
    kind: retry
    max_turns: 1
    verifier: {kind: math, extract: [box]}
  per_task: 32
  max_tokens: 3500    # the only pressure towards brevity: a reply that is cut off is not kept

rounds:
  count: 460          # about two passes over the tasks
  tasks: 32

train:
  method: on_policy_sft
  batch_size: 256     # kept trajectories, so up to four steps a round
  learning_rate: 1.0e-6
  warmup: 5
  weight_decay: 0.01
  validate_every: 20  # rounds

evaluate:
  max_tokens: 30000   # room for the starting model to finish, so that the cap flatters nobody
  greedy: false
