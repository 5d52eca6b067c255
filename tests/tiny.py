"""Tiny models, a tokenizer and data, all built on the spot."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

WORDS = ["the", "cat", "dog", "sees", "likes", "a", "red", "ball", "and", "runs"]
TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
_SIZES = {
    "vocab_size": 261,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "tie_word_embeddings": True,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
_FAMILIES = {
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


def config(family="llama", **changes):
    return AutoConfig.for_model(family, **(_SIZES | _FAMILIES.get(family, {}) | changes))


def model(family="llama", **changes):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config(family, **changes))


def tokenizer(chat_template=TEMPLATE, more_special=(), eos_token="<eos>", **options):
    """One token for each byte."""
    special = ["<eos>", "<start>", "<end>"]
    names = special + sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*special, *more_special])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=eos_token, chat_template=chat_template, **options
    )


def save(folder, family="llama", dtype=torch.float32, **changes):
    model(family, **changes).to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def sentence(rng, words):
    return " ".join(rng.choices(WORDS, k=words))


def write_text(path, lines=200):
    rng = random.Random(0)
    path.write_text("".join(f"{sentence(rng, 8)}.\n" for _ in range(lines)))
    return path


def write_pairs(path, rows=21):
    """Rows of very unequal length."""
    rng = random.Random(0)
    pairs = [
        {
            "prompt": sentence(rng, rng.choice([1, 3, 12])) + "?",
            "completion": " " + sentence(rng, rng.choice([1, 2, 30])),
        }
        for _ in range(rows)
    ]
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return path
