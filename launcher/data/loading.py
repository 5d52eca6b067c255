"""A run's training and evaluation data, from its options."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from launcher.config.recipe import Recipe
from launcher.data.corpus import Corpus, load_corpus
from launcher.data.sources import DataSource, find_data
from launcher.diagnostics import Diagnostic, LauncherError, note, warning
from launcher.terminal import counted


@dataclass(frozen=True)
class RunData:
    train: Corpus
    evaluation: Corpus | None
    remarks: tuple[Diagnostic, ...]

    def identity(self) -> dict[str, Any]:
        return {"data": self.train.digest}


def find_sources(recipe: Recipe) -> tuple[DataSource, DataSource | None]:
    """Those to train on and to evaluate on."""
    data, held_out = find_data(recipe.data, recipe.dataset_config_name), None
    if recipe.eval_data:
        held_out = find_data(recipe.eval_data, recipe.dataset_config_name, "eval")
    if held_out and held_out.files and set(held_out.files) < set(data.files):
        data = data.without(held_out.files)
    if recipe.dataset_config_name and data.files and (not held_out or held_out.files):
        message = "dataset_config_name is for a dataset on the Hub, and the data is local"
        raise LauncherError.of("cannot-work", message, recipe.origin("dataset_config_name"))
    return data, held_out


def load_data(
    sources: tuple[DataSource, DataSource | None],
    recipe: Recipe,
    tokenizer: Any,
    *,
    max_length: int,
    vocabulary: int,
    least_rows: int,
) -> RunData:
    data, held_out = sources
    train = load_corpus(data, recipe, tokenizer, max_length, vocabulary, recipe.cache_dir)
    evaluation, remarks = None, [*_test_files(data), *_left_out(data, train, max_length)]
    if held_out:
        evaluation = load_corpus(
            held_out, recipe, tokenizer, max_length, vocabulary, recipe.cache_dir
        )
        _require_rows(evaluation, 1, held_out.name, "evaluation", max_length)
        remarks += _left_out(held_out, evaluation, max_length)
    elif recipe.eval_fraction and len(train):
        train, evaluation = train.split(recipe.eval_fraction)
    _require_rows(train, least_rows, data.name, "one step", max_length)
    return RunData(train, evaluation, tuple(remarks))


def _test_files(source: DataSource) -> Iterator[Diagnostic]:
    for path in source.files if len(source.files) > 1 else ():
        if re.match(r"(test|val|valid|validation|eval|dev)\b", path.name.lower().replace("_", "-")):
            hint = "give it as --eval_data to hold it out"
            yield warning("trains-on-test", f"{path} is part of the training data", hint=hint)


def _left_out(source: DataSource, corpus: Corpus, max_length: int) -> Iterator[Diagnostic]:
    if corpus.cut:
        message = f"{source.name}: {counted(corpus.cut, 'row')} cut at {max_length} tokens"
        yield warning("rows-cut", message, hint="raise --max_length to keep them whole")
    if corpus.unlabelled:
        message = f"{source.name}: {counted(corpus.unlabelled, 'row')} left out, having no label"
        yield note("rows-skipped", message)


def _require_rows(corpus: Corpus, needed: int, name: str, purpose: str, max_length: int) -> None:
    if len(corpus) >= needed:
        return
    message = f"too little data for {purpose}: {name} gives {counted(len(corpus), 'row')} of up to "
    message += f"{max_length} tokens, and it takes {needed}"
    hint = "add data, hold out less, or lower the batch size (or, for plain text, --max_length)"
    if corpus.unlabelled:
        message += f"; {counted(corpus.unlabelled, 'row')} had no label"
        hint = "raise --max_length, so that prompts leave room" if corpus.cut else hint
    raise LauncherError.of("too-little-data", message, hint=hint)
