"""The tokenizer of a run."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from launcher.config.recipe import Recipe
from launcher.model.stored import explained


def load_tokenizer(recipe: Recipe) -> Any:
    name = recipe.tokenizer or recipe.model
    with explained(f"the tokenizer of {name}", hint="pass --tokenizer"):
        if Path(name).is_file():
            raise ValueError("a config file comes with none")
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=recipe.trust_remote_code)
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise ValueError("there are no tokenizer files")
        if not tokenizer.is_fast or tokenizer.eos_token_id is None:
            raise ValueError("it must be a fast tokenizer with an end token")
    if recipe.chat_template:
        with explained(f"the chat template {recipe.chat_template}"):
            tokenizer.chat_template = Path(recipe.chat_template).read_text(encoding="utf-8-sig")
    return tokenizer
