"""axolotl's datasets and prompt formats."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from launcher.config.structures import typed_scalar
from launcher.convert.common import convert_source
from launcher.convert.ledger import Key, Ledger, Section
from launcher.diagnostics import spelled

# What we find unasked, by the key that names it there.
_FOUND = {
    "field_messages": ("messages", "conversations", "conversation"),
    "message_field_role": ("role", "from"),
    "message_field_content": ("content", "value"),
    "role": ("role", "from"),
    "content": ("content", "value"),
    "field_tools": ("tools",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt"),
    "system": ("system",),
    "tool": ("tool",),
}


def convert_data(ledger: Ledger, keys: Section) -> bool:
    """Returns whether anything is held out."""
    if listed := keys.take("datasets"):
        ledger.carry(listed, data=_listed(ledger, keys, listed))
        if ledger.has("text_column") and ledger.has("prompt_format"):
            ledger.differs("Alpaca data that has the text column too is read as plain text", listed)
    if key := keys.take("train_on_inputs"):
        ledger.carry(key, assistant_only_loss=not key.is_on, completion_only_loss=not key.is_on)
    share, tests = keys.take("val_set_size"), keys.take("test_datasets")
    if share and share.number:
        ledger.carry(share, **{"eval_rows" if share.number > 1 else "eval_fraction": share.value})
    elif share:
        ledger.note(share, "so already", "nothing is held out of the training data")
    if tests:
        _test_data(ledger, tests, _listed(ledger, keys, tests))
    return bool(tests or (share and share.number))


def convert_template(ledger: Ledger, keys: Section) -> None:
    if key := keys.take("chat_template_kwargs"):
        ledger.carry(key, chat_template_kwargs=key.item.plain(typed_scalar))
    text, named = keys.take("chat_template_jinja"), keys.take("chat_template")
    if text and (named is None or named.word == "jinja"):
        _own_template(ledger, text)
    elif text:
        ledger.note(text, "no bearing", "chat_template names another")
    if named and named.word in ("jinja", "tokenizer_default"):
        ledger.note(named, "so already", "the given template, or else the tokenizer's, is used")
    elif named:
        _named_template(ledger, named, ledger.recipe.get("model") or "")


def _own_template(ledger: Ledger, key: Key) -> None:
    """Its text, or the path of its file."""
    if "{" in str(key.value):
        ledger.carry_as_a_file(key, "chat_template", str(key.value))
    else:
        ledger.carry(key, chat_template=key.value)


def _named_template(ledger: Ledger, key: Key, model: str) -> None:
    """They are axolotl's files, so we have them only where it is installed."""
    package = find_spec("axolotl")
    files = Path(package.origin).parent.rglob("*.jinja") if package and package.origin else ()
    if file := next((each for each in files if each.stem == key.word), None):
        ledger.carry_as_a_file(key, "chat_template", file.read_text(encoding="utf-8"))
    elif _letters(Path(model).name).removeprefix("meta").startswith(_letters(key.word)):
        ledger.note(key, "so already", "by its name, the model's own template has this format")
        hint = "see it with --dry_run; for another, or if it has none, pass --chat_template FILE"
        ledger.differs(f"the template of {model} stands for axolotl's {key.value}", key, hint)
    else:
        ledger.refuse(key, "convert where axolotl is installed, or give chat_template_jinja")


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _listed(ledger: Ledger, keys: Section, key: Key) -> list[dict[str, Any]]:
    return [source for entry in keys.inside(key) for source in _sources(ledger, entry)]


def _sources(ledger: Ledger, keys: Section) -> list[dict[str, Any]]:
    source = convert_source(ledger, keys)
    if kind := keys.take("type"):
        _format(ledger, kind, keys)
    if file_type := keys.take("ds_type"):
        ledger.note(file_type, "no bearing", "a file's name tells its format")
    for key in keys.take_all("chat_template chat_template_jinja"):
        if key.word == "tokenizer_default" and not ledger.has("chat_template"):
            ledger.note(key, "so already", "the tokenizer's template is used")
        else:
            ledger.refuse(key, "a run has one template; move it to the top level")
    sources = [source]
    if (files := keys.take("data_files")) and source.get("path") in ("json", "csv", "parquet"):
        sources = [{"path": each} for each in spelled(files.value).split(",")]
        ledger.note(files, "carried over", "each is a source")
    elif files:
        ledger.refuse(files, "download those files, and list each as a path")
    inner = [*keys.inside(keys.take("message_property_mappings")), *keys.inside(keys.take("roles"))]
    for section in (keys, *inner):
        for key in section.take_all(" ".join(_FOUND)):
            if set(key.word.split(",")) <= set(known := _FOUND[key.own_name]):
                ledger.note(key, "so already", "it is found unasked")
            else:
                ledger.refuse(key, f"rename it in the data to {' or '.join(known)}")
        section.judge_the_rest()
    return sources


def _format(ledger: Ledger, kind: Key, keys: Section) -> None:
    if kind.word == "alpaca":
        ledger.carry(kind, prompt_format="alpaca")
    elif kind.word == "chat_template":
        ledger.note(kind, "so already", "chats are written by the template")
    elif kind.word == "completion":
        ledger.differs(
            "documents are joined into full blocks here, with an end token between", kind
        )
        if column := keys.take("field"):
            ledger.note(column, "carried over", "text_column")
        ledger.carry(kind, text_column=column.value if column else "text")
    else:
        ledger.refuse(kind, "the formats here are alpaca, chat_template and completion")


def _test_data(ledger: Ledger, key: Key, sources: list[dict[str, Any]]) -> None:
    for source in sources:
        split = source.pop("split", "train")
        is_a_file = bool(Path(str(source.get("path", ""))).suffix)
        if not (is_a_file and split == "train"):  # which is their name for a file's one split
            source["split"] = split
    if len(sources) == 1 and sources[0].keys() == {"path", "split"}:
        ledger.carry(key, eval_data=sources[0]["path"], dataset_test_split=sources[0]["split"])
    else:
        ledger.carry(key, eval_data=sources)
