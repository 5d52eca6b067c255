"""Data through the command's own dry run, in this process."""

import json
from contextlib import redirect_stdout
from importlib.util import find_spec
from io import StringIO
from itertools import groupby
from pathlib import Path

import tiny
from resolving import recipe_of

from launcher.cli import main
from launcher.data.dataset import load_data
from launcher.data.sources import select_sources
from launcher.data.tokenize import TokenizeConfig

TRL_TEMPLATES = {
    path.stem: path
    for path in sorted(Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
    if "_training" not in path.stem
}


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def loaded(data, cache, tokenizer=None, max_length=200, stop_ids=(), **options):
    """What a run would train on, with no model."""
    recipe, tokenizer = recipe_of(data=data, **options), tokenizer or tiny.tokenizer()
    assert not recipe.diagnostics
    tokenizing = TokenizeConfig(recipe, tokenizer, max_length, len(tokenizer), stop_ids)
    return load_data(select_sources(recipe, [cache]), recipe, tokenizing, cache, 1, 42)


def marked(data, tokenizer=None):
    """Each row as text, with its labels in brackets."""
    tokenizer, rows = tokenizer or tiny.tokenizer(), []
    for ids, labels in data.train.read(range(len(data.train))):
        runs = groupby(zip(ids, labels, strict=True), key=lambda each: bool(each[1] >= 0))
        texts = [(on, tokenizer.decode([int(each[on]) for each in run])) for on, run in runs]
        rows.append("".join(f"[{text}]" if on else text for on, text in texts))
    return rows


def remarks(data, code):
    return [found.message for found in data.remarks if found.code == code]


def dry_run(*words):
    """The exit status and the JSON."""
    with redirect_stdout(StringIO()) as printed:
        status = main(["train", *map(str, words), "--dry_run", "--json"])
    return status, json.loads(printed.getvalue())
