"""Tiny random models, with a byte-level tokenizer and real chat templates."""

from importlib import resources

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from driftline.models.chat import Chat
from driftline.models.policy import PolicySpec

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BOS, START, EOS = 257, 258, 259
VOCABULARY = 264

_COMMON = {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
_ATTENTION = _COMMON | {
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
}
_MIXED = _ATTENTION | {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_DELTA_RULE = _ATTENTION | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
ARCHITECTURES = {
    "llama": ("llama", _ATTENTION),
    "qwen2": ("qwen2", _ATTENTION),
    "qwen3": ("qwen3", _ATTENTION),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.2}),
    "sliding": ("mistral", _ATTENTION | {"sliding_window": 16}),
    "alibi": ("bloom", _COMMON | {"n_head": 4}),
    "recurrent": ("mamba", _COMMON | {"state_size": 4}),
    "scaled_logits": ("granite", _ATTENTION | {"logits_scaling": 4.0}),
    "multiplied_logits": ("cohere", _ATTENTION | {"logit_scale": 0.5}),
    "soft_caps": (
        "gemma2",
        _MIXED | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.2},
    ),
    "shared_keys": (
        "gemma4_text",
        _MIXED
        | {"num_hidden_layers": 4, "layer_types": 2 * _MIXED["layer_types"]}
        | {"num_kv_shared_layers": 2, "global_head_dim": 16}
        | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8},
    ),
    "sinks": ("gpt_oss", _MIXED | _EXPERTS | {"max_position_embeddings": 131_072}),
    "chunked": (
        "llama4_text",
        _ATTENTION
        | _EXPERTS
        | {"attention_chunk_size": 16, "no_rope_layers": [1, 0], "intermediate_size_mlp": 32}
        | {"floor_scale": 24, "attn_scale": 1.0},
    ),
    "experts": ("mixtral", _ATTENTION | _EXPERTS),
    "convolutions": ("lfm2", _ATTENTION | {"layer_types": ["conv", "full_attention"]}),
    "delta_rule": ("qwen3_5_text", _DELTA_RULE),
    "mamba2": (
        "granitemoehybrid",
        _ATTENTION
        | {"layer_types": ["mamba", "attention"], "num_local_experts": 0}
        | {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 32}
        | {"shared_intermediate_size": 32},
    ),
    "own_attention": (
        "xglm",
        {"d_model": 32, "num_layers": 2, "attention_heads": 4, "ffn_dim": 64},
    ),
    "other_recurrence": ("minimax", _ATTENTION | _EXPERTS),
}

LAYER_KINDS = [
    *("scaled_logits", "multiplied_logits", "soft_caps", "sliding", "shared_keys", "sinks"),
    *("chunked", "experts", "convolutions", "delta_rule", "mamba2", "recurrent"),
]


def trl_template(name):
    return (resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def tiny_tokenizer(template=CHATML):
    """One token a byte, except that "42" merges. It pads with its EOS, and adds a BOS if asked."""
    vocabulary = {c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary | {"42": 256}, [("4", "2")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "<|im_start|>", "<|im_end|>", "<|endoftext|>"])
    core.add_tokens(["<think>", "</think>"])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=template,
    )


def tiny_chat(template=CHATML, **options):
    return Chat(tiny_tokenizer(template), PolicySpec(), **options)


def tiny_model(architecture="llama", **changes):
    model_type, settings = ARCHITECTURES[architecture]
    ids = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **ids | settings | changes)
    model = AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():  # the padding row starts at zero, and it is also the EOS
        model.get_input_embeddings().weight[EOS].normal_(std=0.2)
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # or a state is forgotten before it could matter
                parameter.fill_(-3)
    return model


def save_tiny(folder, architecture="llama", template=CHATML, **changes):
    tiny_model(architecture, **changes).save_pretrained(folder)
    tiny_tokenizer(template).save_pretrained(folder)
    return folder


def save_guesser(folder):
    """Answers "Case n" with one of four letters, evenly, and stops. So it can learn, for real."""
    model, chat = tiny_model().train(), tiny_chat()
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, 100)
    for step in range(100):
        cases = (str(100 + (step * 37 + row * 113) % 900).replace("42", "43") for row in range(4))
        texts = [
            f"<|im_start|>user\nCase {case}<|im_end|>\n<|im_start|>assistant\n{letter}<|im_end|>"
            for case in cases
            for letter in "abcd"
        ]
        ids = torch.tensor(chat.tokenizer(texts, add_special_tokens=False)["input_ids"])
        labels = torch.cat([torch.full_like(ids[:, :-2], -100), ids[:, -2:]], dim=1)
        model(input_ids=ids, labels=labels).loss.backward()
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    chat.tokenizer.save_pretrained(folder)
    return folder


def save_adapter(model, folder, rank=4):
    """A LoRA adapter that, unlike a fresh one, changes the model's output."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    adapted = get_peft_model(model, LoraConfig(r=rank, target_modules=["q_proj", "v_proj"]))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    adapted.save_pretrained(folder)
    return adapted.eval()


def reference_logprobs(model, ids):
    """Each token's log-probability given those before it, by the plainest route. The first is 0."""
    logprobs = model(input_ids=torch.tensor([ids], device=model.device)).logits[0, :-1].float()
    chosen = logprobs.log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    return torch.cat([chosen.new_zeros(1), chosen])


def gradient(model):
    """The gradient as one vector. It is cleared for the next use."""
    trained = [p for p in model.parameters() if p.requires_grad]
    flat = torch.cat(
        [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in trained]
    )
    model.zero_grad()
    return flat
