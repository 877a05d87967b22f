"""Byte-level tokenizers with a family's real template, and with its tags as single tokens."""

import re
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GenerationConfig, LlamaConfig, PreTrainedTokenizerFast

from driftline.models.chat import Chat
from driftline.models.policy import PolicySpec
from support.models import trl_template

_SPECIAL = (
    r'<\|[\w"]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|\[/?[A-Z_]{4,}\]|<\w+_of_\w+>|</assistant>'
)
_ORDINARY = ("<think>", "</think>", "<tool_call>", "</tool_call>")

GRANITE = """
{%- macro turn(role, text) %}<|start_of_role|>{{ role }}<|end_of_role|>{{ text }}<|end_of_text|>
{% endmacro %}
{%- if tools %}{{ turn("system", tools | tojson) }}{% endif %}
{%- for m in messages %}
  {%- if m.role == "tool" %}
    {{- turn("user", "\\n<tool_response>\\n" + m.content + "\\n</tool_response>") }}
  {%- else %}
    {%- set parts = namespace(all=[m.content] if m.content else []) %}
    {%- for call in m.tool_calls or [] %}
      {%- set block = "<tool_call>\\n" + call.function | tojson + "\\n</tool_call>" %}
      {%- set parts.all = parts.all + [block] %}
    {%- endfor %}
    {{- turn(m.role, parts.all | join("\\n")) }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}"""
"""Granite 4's turns and calls, since TRL has no template of that family."""


def tokenizer_for(template):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    unrendered = ["<|constrain|>", "<|python_tag|>"]
    core.add_special_tokens(
        ["<s>", "</s>", *unrendered, *sorted({*re.findall(_SPECIAL, template)})]
    )
    core.add_tokens([tag for tag in _ORDINARY if tag in template])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


@cache
def chat_for(template, **template_args):
    """From a template, or the name of one of TRL's. No config lists the stop tokens."""
    tokenizer = tokenizer_for(template if "{" in template else trl_template(template))
    return Chat(tokenizer, PolicySpec(template_args=template_args))


def save_without_weights(folder, name):
    """Enough for every stage before training, with a scripted sampler."""
    tokenizer = tokenizer_for(trl_template(name))
    tokenizer.save_pretrained(folder)
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": tokenizer.bos_token_id}
    LlamaConfig(max_position_embeddings=8192, **ids).save_pretrained(folder)
    GenerationConfig(**ids).save_pretrained(folder)
    return str(folder)
