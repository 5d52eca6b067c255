"""Models with random weights, and data, for machines that can download nothing."""

import json
import re
from pathlib import Path
from pydoc_data.topics import topics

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


def random_llama(size: str, folder: Path, family: str = "llama", **changes: float) -> Path:
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(
        topics.values(), 2048, show_progress=False, special_tokens=["<eos>"]
    )
    PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, eos_token="<eos>").save_pretrained(
        folder
    )
    options = {"tie_word_embeddings": True, "max_position_embeddings": 4096, **changes}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **LLAMAS[size] | options))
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
