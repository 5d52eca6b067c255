"""A run's corpora to train and to evaluate on, and all that there is to say about them."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from launcher.config.recipe import DataOptions
from launcher.data.cache import load_corpus
from launcher.data.chat.template import is_reserved, reads
from launcher.data.corpus import Corpus
from launcher.data.findings import ALPACA_AS, APPLIED, BEYOND, CUT, FORM, STOP, UNLABELLED, Findings
from launcher.data.folders import Listing
from launcher.data.mixing import Mixture
from launcher.data.samples import Tokenizing
from launcher.data.selection import Selection
from launcher.data.sources import DataSource
from launcher.data.steps import DataOrder
from launcher.diagnostics import Diagnostic, LauncherError, error, note
from launcher.terminal import counted

# Options that only some rows take.
_FOR_SOME_ROWS = {
    **dict.fromkeys(["text_column", "prompt_column", "completion_column"], "a column of that name"),
    "chat_template": "chats",
    "chat_template_kwargs": "chats",
    "prompt_format": "prompts with completions",
    "assistant_only_loss": "chats, and prompts with completions",
}


@dataclass(frozen=True)
class Part:
    """One source's share in the training corpus."""

    name: str
    listing: Listing
    corpus: Corpus
    findings: Findings


@dataclass(frozen=True)
class RunData:
    parts: list[Part]
    train: Corpus
    order: DataOrder
    evaluation: dict[str, Corpus]  # by a short name
    remarks: tuple[Diagnostic, ...]
    outgrows_the_model: bool  # whether it has a token past the model's vocabulary

    def identity(self) -> dict[str, Any]:
        """A position means the same rows only among the same tokens, in the same order."""
        mixture, digest = self.order.mixture, self.train.digest
        shares = (
            [mixture.sizes, mixture.shares.round(12).tolist()] if len(mixture.weights) > 1 else None
        )
        if shares or self.order.pack_tokens:
            digest = hashlib.sha256(
                json.dumps([digest, shares, self.order.pack_tokens]).encode()
            ).hexdigest()
        return {"data": digest}

    @property
    def stop_tokens(self) -> list[str]:
        """Those that end what is trained."""
        return sorted({token for part in self.parts for token in part.findings.subjects(STOP)})

    @property
    def prompt_form(self) -> str | None:
        """How prompts were written, if all were alike. `generate` then writes its own so."""
        forms = {form for part in self.parts for form in part.findings.subjects(FORM)}
        return forms.pop() if len(forms) == 1 else None

    def too_little(self) -> Diagnostic | None:
        if self.order.items() >= self.order.global_batch:
            return None
        have = counted(self.order.items(), self.order.unit)
        return _too_little(self.parts, "one step", have, self.order.global_batch)


def load_data(
    selection: Selection,
    options: DataOptions,
    tokenizing: Tokenizing,
    cache: Path,
    global_batch: int,
    seed: int,
) -> RunData:
    check_template_arguments(options, tokenizing.tokenizer, tokenizing.template_name)
    remarks, loaded = list(selection.remarks()), _load_alike(selection, tokenizing, cache)
    for part in loaded:
        remarks += part.findings.remarks(part.name, tokenizing.template_name, tokenizing.max_length)
    remarks = list(dict.fromkeys(remarks))
    parts, tests = loaded[: len(selection.train)], loaded[len(selection.train) :]
    names = _short_names([part.name for part in parts])
    evaluation = {
        "" if i is None else names[i]: each.corpus
        for i, each in zip(selection.held_out, tests, strict=True)
    }
    share = options.eval_fraction or options.eval_rows / max(sum(len(p.corpus) for p in parts), 1)
    for index, part in enumerate(parts if options.holds_out else ()):
        if len(part.corpus):
            kept, evaluation[names[index]] = part.corpus.split(share)
            parts[index] = replace(part, corpus=kept)
    for purpose, group in {"training": parts, "evaluation": tests}.items():
        if empty := [part for part in group if not len(part.corpus)]:
            raise LauncherError(_too_little(empty, purpose, "0 rows", 1), *remarks)
    if idle := list(_idle_options(options, loaded)):
        raise LauncherError(*idle)

    train = Corpus.join([part.corpus for part in parts])
    mixture = Mixture(tuple(len(part.corpus) for part in parts), tuple(options.weights()))
    order = DataOrder(
        mixture, global_batch, seed, train.lengths, tokenizing.max_length * options.packing
    )
    weighted = parts if len(mixture.weights) > 1 else ()
    for part, share, repeats in zip(weighted, mixture.shares, mixture.repeats, strict=False):
        message = (
            f"{part.name} is {share:.1%} of the mixture, and repeats {repeats:.3g} times an epoch"
        )
        remarks.append(note("mixture", message))
    return RunData(
        parts,
        train,
        order,
        evaluation,
        tuple(remarks),
        any(part.findings.count(BEYOND) for part in loaded),
    )


def _load_alike(selection: Selection, tokenizing: Tokenizing, cache: Path) -> list[Part]:
    """If Alpaca data is trained on as chats, all the run's other Alpaca data becomes chats too."""

    def load(source: DataSource, how: Tokenizing) -> Part:
        return Part(source.name, source.listing, *load_corpus(source, how, cache))

    sources = [*selection.train, *selection.held_out.values()]
    parts = [load(source, tokenizing) for source in sources]
    forms = [part.findings.subjects(ALPACA_AS) for part in parts]
    if ["chat"] not in forms[: len(selection.train)]:
        return parts
    as_chats = replace(tokenizing, alpaca_has_history=True)
    every = zip(sources, parts, forms, strict=True)
    return [load(source, as_chats) if "plain" in form else part for source, part, form in every]


def check_template_arguments(options: DataOptions, tokenizer: Any, template: str) -> None:
    for name in options.chat_template_kwargs or () if tokenizer.chat_template else ():
        if is_reserved(tokenizer, name) or not reads(tokenizer, name):
            message = f"chat_template_kwargs: {template} has no argument {name}"
            raise LauncherError.of("cannot-work", message, options.origin("chat_template_kwargs"))


def _idle_options(options: DataOptions, parts: list[Part]) -> Iterator[Diagnostic]:
    applied = {key for part in parts for key in part.findings.subjects(APPLIED)}
    for key, rows in _FOR_SOME_ROWS.items():
        if getattr(options, key) != options.declarations[key].default and key not in applied:
            message = f"--{key} has no effect: it is for {rows}, and the data has none"
            yield error("cannot-work", message, options.origin(key))


def _short_names(paths: list[str]) -> list[str]:
    """For metrics. Sources that would share one get their numbers."""
    names = [
        re.sub(r"\W+", "_", Path(path).name.partition(".")[0]).strip("_") or "data"
        for path in paths
    ]
    return [name if names.count(name) == 1 else f"{name}_{i}" for i, name in enumerate(names, 1)]


def _too_little(parts: list[Part], purpose: str, have: str, needed: int) -> Diagnostic:
    names = ", ".join(part.name for part in parts)
    message = f"too little data for {purpose}: {names} gives {have}, and it takes {needed}"
    hint = "add data, hold out less, or lower the batch size (or, for plain text, --max_length)"
    if unlabelled := sum(part.findings.count(UNLABELLED) for part in parts):
        message += f"; {counted(unlabelled, 'row')} had no label"
        if any(part.findings.count(CUT) for part in parts):
            hint = "raise --max_length, so that prompts leave room"
    return error("too-little-data", message, hint=hint)
