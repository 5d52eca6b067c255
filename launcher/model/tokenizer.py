"""The tokenizer of a run, with its new tokens and its template."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AddedToken, AutoTokenizer

from launcher.config.recipe import Recipe
from launcher.diagnostics import LauncherError
from launcher.model import hub
from launcher.model.assets import TOKENIZER_FILES
from launcher.model.hub import HubUnreachable, wrap_load_errors
from launcher.model.stored import StoredModel


@dataclass(frozen=True)
class RunTokenizer:
    tokenizer: Any
    is_the_sources: bool  # and unchanged
    has_new_tokens: bool  # which the model has never learned to read or write


def load_tokenizer(recipe: Recipe, stored: StoredModel) -> RunTokenizer:
    if recipe.tokenizer:
        tokenizer = _load(recipe.tokenizer, None, recipe.trust_remote_code)
    else:
        tokenizer = own_tokenizer(stored)
    learns_chats = bool(recipe.chat_template and not tokenizer.chat_template)
    new = [each for each in recipe.add_tokens if each not in tokenizer.get_added_vocab()]
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in new])
    if recipe.eos_token:
        if recipe.eos_token not in tokenizer.get_vocab():
            message = f"eos_token: {recipe.eos_token} is no token of the tokenizer"
            raise LauncherError.of("bad-value", message, hint="add it with --add_tokens")
        tokenizer.add_special_tokens({"eos_token": recipe.eos_token})
    if tokenizer.eos_token_id is None:
        message = "the tokenizer has no end token"
        raise LauncherError.of("no-model", message, hint="pass --eos_token")
    if recipe.chat_template:
        with wrap_load_errors(f"the chat template {recipe.chat_template}"):
            tokenizer.chat_template = Path(recipe.chat_template).read_text(encoding="utf-8-sig")
    has_its_own = stored.adapter and not is_the_bases(tokenizer, stored)
    changes = (recipe.tokenizer, has_its_own, new, recipe.eos_token, recipe.chat_template)
    has_a_new_end = bool(recipe.eos_token) and tokenizer.eos_token_id not in stored.stop_ids
    return RunTokenizer(tokenizer, not any(changes), bool(new) or has_a_new_end or learns_chats)


def own_tokenizer(stored: StoredModel) -> Any:
    """Returns the adapter's tokenizer if it has one, and else the model's."""
    has_its_own = stored.adapter and (stored.adapter.folder / "tokenizer_config.json").exists()
    owner = stored.adapter if stored.adapter and has_its_own else stored
    # The model's type may choose the tokenizer's class, and an adapter's folder does not say it.
    return _load(owner.name, owner.commit, stored.trust_remote_code, config=stored.config)


def is_the_bases(tokenizer: Any, stored: StoredModel) -> bool:
    """Whether an adapter's tokenizer is still that of the model beneath it."""
    try:
        theirs = _load(stored.name, stored.commit, stored.trust_remote_code)
    except HubUnreachable:
        raise
    except LauncherError:
        return False
    return (
        tokenizer.get_vocab() == theirs.get_vocab()
        and tokenizer.special_tokens_map == theirs.special_tokens_map
        and tokenizer.chat_template == theirs.chat_template
    )


def _load(name: str, commit: str | None, trust_remote_code: bool, **options: Any) -> Any:
    if commit is None and not os.path.exists(name):
        commit = hub.download_files(name, None, TOKENIZER_FILES, "check --tokenizer").name
    try:
        tokenizer = _read(name, commit, trust_remote_code, **options)
    except HubUnreachable:  # its files are here by now, and transformers asked for more
        tokenizer = _read(name, commit, trust_remote_code, local_files_only=True, **options)
    if commit and not tokenizer.chat_template:  # refuses if the file may only be uncached
        hub.has_file(name, commit, "chat_template.jinja")
    return tokenizer


def _read(name: str, commit: str | None, trust_remote_code: bool, **options: Any) -> Any:
    with wrap_load_errors(f"the tokenizer of {name}", hint="pass --tokenizer"):
        if Path(name).is_file():
            raise ValueError("a config file comes with none")
        tokenizer = AutoTokenizer.from_pretrained(
            name, revision=commit, trust_remote_code=trust_remote_code, **options
        )
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            if commit:  # refuses if the file may only be uncached
                hub.has_file(name, commit, "tokenizer.json")
            raise ValueError("there are no tokenizer files")
        if not tokenizer.is_fast:
            raise ValueError("it must be a fast tokenizer")
    return tokenizer
