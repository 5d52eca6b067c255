"""Models with random weights, and data, for machines that can download nothing."""

import json
import re
import struct
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

_KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
LLAMAS = {
    name: dict(zip([*_KEYS.split(), "vocab_size"], sizes, strict=True))
    for name, sizes in {
        "tiny": (32, 64, 2, 4, 2, 2048),
        "10m": (256, 1024, 8, 4, 2, 2048),
        "135m": (576, 1536, 30, 9, 3, 49152),  # the shape of SmolLM2-135M
        "400m": (1024, 3584, 24, 16, 4, 32768),
        "1b": (2048, 8192, 16, 32, 8, 128256),  # that of Llama 3.2 1B
    }.items()
}


_100M = {"hidden_size": 512, "num_attention_heads": 8, "num_hidden_layers": 8, "vocab_size": 49152}
_ROUTED = {"n_routed_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 384}
_ROUTED |= {"first_k_dense_replace": 1, "intermediate_size": 1536, "n_group": 1, "topk_group": 1}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 64}
# Other architectures, each of about 100M parameters.
FAMILIES = {
    "gpt_oss": _100M
    | _GROUPED
    | {"num_local_experts": 16, "num_experts_per_tok": 2, "intermediate_size": 384},
    "glm4_moe": _100M | _GROUPED | _ROUTED,
    "deepseek_v3": _100M
    | _ROUTED
    | {"num_key_value_heads": 8, "q_lora_rank": 192, "kv_lora_rank": 128}
    | {"qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 64},
    "granite": _100M
    | {"num_hidden_layers": 20, "num_key_value_heads": 2, "intermediate_size": 2048}
    | {"logits_scaling": 8.0, "embedding_multiplier": 12.0, "residual_multiplier": 0.22},
}


def random_llama(size: str, folder: Path, family: str = "llama", **changes: float) -> Path:
    return random_model(family, LLAMAS[size] | changes, folder)


def random_model(family: str, sizes: dict[str, Any], folder: Path) -> Path:
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(
        topics.values(), 2048, show_progress=False, special_tokens=["<eos>"]
    )
    PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, eos_token="<eos>").save_pretrained(
        folder
    )
    options = {"tie_word_embeddings": True, "max_position_embeddings": 4096, **sizes}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **options))
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def python_topics(path: Path, repeats: int = 1) -> Path:
    path.write_text("\n".join(topics.values()) * repeats, encoding="utf-8")
    return path


def python_paragraphs(path: Path) -> Path:
    """Rows of unequal length: a paragraph, and the one that follows it."""
    parts = [part for part in re.split(r"\n\n+", "\n".join(topics.values())) if len(part) > 80]
    rows = ({"question": a, "answer": b} for a, b in zip(parts[::2], parts[1::2], strict=False))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def sparse_token_files(folder: Path, tokens: int, shards: int) -> Path:
    """Writes Megatron's files of documents of 1,000 zeros, which take no room on the disk."""
    folder.mkdir()
    documents = tokens // shards // 1000
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, documents, documents + 1)
    # Only the ends of an index are written, since nothing else of it may be read.
    ends = {
        0: header + struct.pack("<i", 1000) * min(documents, 8),
        len(header) + 4 * (documents - 1): struct.pack("<i", 1000),
        len(header) + 12 * documents - 8: struct.pack("<q", 2000 * (documents - 1)),
    }
    for number in range(shards):
        with (folder / f"{number:04}.bin").open("wb") as file:
            file.truncate(2000 * documents)
        with (folder / f"{number:04}.idx").open("wb") as file:
            file.truncate(len(header) + 20 * documents + 8)
            for place, content in ends.items():
                file.seek(place)
                file.write(content)
    return folder
