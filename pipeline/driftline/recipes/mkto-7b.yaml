# M-KTO (arXiv 2409.02392) on a 7B model that reasons with Python, for 8 GPUs of 80 GB.
# It has the paper's settings, and needs the [vllm] extra and bubblewrap.
name: mkto-7b

policy:
  # The method assumes a model that already uses the tool. To teach one, train `method: sft` on
  # tasks.demonstration in another recipe, and name that recipe's file here.
  model: Qwen/Qwen2.5-Math-7B-Instruct
  max_context: 4096
  # Qwen's maths models read a program's output inside their own turn, in an ```output block.
  # Their own template would put it in a user message. Remove this for any other model.
  chat_template: |-
    {%- for message in messages %}
      {%- set is_a_call = not loop.last and loop.nextitem.role == 'tool' %}
      {%- set goes_on = not loop.first and loop.previtem.role == 'tool' %}
      {%- if message.role == 'tool' %}
        {{- '' if loop.previtem.content.endswith('```output') else '\n```output' }}
        {{- '\n' + message.content.rstrip() + '\n```\n' }}
      {%- else %}
        {{- '' if goes_on else '<|im_start|>' + message.role + '\n' }}
        {{- message.content + ('' if is_a_call else '<|im_end|>\n') }}
      {%- endif %}
    {%- endfor %}
    {%- if messages[-1].role == 'tool' %}
      {{- '' if add_generation_prompt else '<|im_end|>\n' }}
    {%- elif add_generation_prompt %}
      {{- '<|im_start|>assistant\n' }}
    {%- endif %}

tasks:
  source: {hub: nlile/hendrycks-MATH-benchmark, split: train}   # the paper has 60,000 prompts
  system: >-          # the one that the model's card gives for reasoning with programs
    Please integrate natural language reasoning with programs to solve the problem above, and put
    your final answer within \boxed{}.
  prompt: "{problem}"
  answer: "{answer}"
  skip_bad_rows: true   # a few of MATH's answers are empty
  holdout: {hub: HuggingFaceH4/MATH-500, split: test}
  validation: 0.02

replicas:
  sample: auto        # a copy of the policy on each GPU

sample:
  sampler: vllm
  environment:
    kind: python
    instructions: ""  # the system prompt says it all
    stop: "```output" # or the model would go on, and make up the output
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
  launch: {processes: 8, strategy: fsdp}   # weights, gradients and AdamW are 122 GB in all

evaluate:
  temperature: 0      # greedy
