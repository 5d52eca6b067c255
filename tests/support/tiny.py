"""Tiny models, a tokenizer and data, all built on the spot."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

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
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
_WRAPPERS = {
    "gemma3": {
        "vision_config": _VISION
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8},
        "mm_tokens_per_image": 4,
    },
    "qwen3_5": {
        "vision_config": _VISION
        | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4}
    },
}
_FAMILIES = {
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "glm4_moe": {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "qwen3_next": _HYBRID
    | {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
    "qwen3_5": _HYBRID
    | {
        "head_dim": 32,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
    },
}


def config(family="llama", **changes):
    text = _SIZES | _FAMILIES.get(family, {}) | changes
    if family in _WRAPPERS:
        tied = {"tie_word_embeddings": text["tie_word_embeddings"]}
        return AutoConfig.for_model(family, text_config=text, **_WRAPPERS[family], **tied)
    return AutoConfig.for_model(family, **text)


def model(family="llama", **changes):
    torch.manual_seed(0)
    auto = AutoModelForImageTextToText if family in _WRAPPERS else AutoModelForCausalLM
    return auto.from_config(config(family, **changes))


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
    if family in _WRAPPERS:
        (folder / "preprocessor_config.json").write_text('{"do_resize": false}')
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


PLANNED = {
    "hidden_size": 128,
    "intermediate_size": 384,
    "head_dim": 32,
    "num_hidden_layers": 6,
    "vocab_size": 2048,
}


def llama_3(folder, size):
    """The config alone."""
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    sizes = dict(
        zip(keys, {8: (4096, 14336, 32, 32), 70: (8192, 28672, 80, 64)}[size], strict=True)
    )
    sizes |= {"vocab_size": 128256, "num_key_value_heads": 8, "head_dim": 128, "dtype": "bfloat16"}
    config(**sizes, tie_word_embeddings=False, max_position_embeddings=2**17).save_pretrained(
        folder
    )
    return folder
