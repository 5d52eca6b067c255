"""A run's data to train and to evaluate on, and all that the rest of the launcher may ask of it."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, zip_longest
from pathlib import Path
from typing import Any, Self

import datasets
import numpy as np

from launcher.config.recipe import DataOptions
from launcher.data.cache import Corpus, load_corpus
from launcher.data.chat.template import is_reserved, reads
from launcher.data.files import Listing
from launcher.data.findings import Findings, Kind
from launcher.data.rows import TokenRow
from launcher.data.sampler import Mixture, Position, Sampler
from launcher.data.sources import DataSource, Selection, short_names
from launcher.data.tokenize import TokenizeConfig
from launcher.diagnostics import Diagnostic, LauncherError, error, note
from launcher.terminal import counted

_ROWS_OF_EACH_SOURCE = 3  # in an audit
_PERCENTILES = {"min": 0, "p10": 10, "median": 50, "p90": 90, "p99": 99, "max": 100}
_MOST_LEFT_OVER = 0.05  # of a run's tokens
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
    """A run's tokenized rows and their order. A `state` is a `DataLoader`'s state dict.

    The first four fields are for `data/` alone.
    """

    parts: list[Part]
    train: Corpus
    sampler: Sampler
    evaluation: dict[str, Corpus]  # by a short name
    remarks: tuple[Diagnostic, ...]
    outgrows_the_model: bool  # whether it has a token past the model's vocabulary

    @property
    def fingerprint(self) -> str:
        """A digest of the training tokens, and of all that decides their order but the seed."""
        mixture, pack_tokens = self.sampler.mixture, self.sampler.pack_tokens
        shares = None
        if len(mixture.weights) > 1:
            shares = [mixture.sizes, mixture.shares.round(12).tolist()]
        if not (shares or pack_tokens):
            return self.train.digest
        described = json.dumps([self.train.digest, shares, pack_tokens])
        return hashlib.sha256(described.encode()).hexdigest()

    @property
    def eval_fingerprint(self) -> str:
        return " ".join(corpus.digest for corpus in self.evaluation.values())

    @property
    def eval_label_counts(self) -> dict[str, int]:
        """The number of labels in each evaluation set, by its name."""
        return {name: int(corpus.labels.sum()) for name, corpus in self.evaluation.items()}

    @property
    def has_several_sources(self) -> bool:
        return len(self.parts) > 1 or len(self.evaluation) > 1

    @property
    def files(self) -> list[Path]:
        """The files that are trained on."""
        return [path for part in self.parts for path in part.listing.files]

    @property
    def global_batch(self) -> int:
        return self.sampler.global_batch

    @property
    def epoch_size(self) -> int:
        """The number of rows in the first epoch, or of packs under `--packing`."""
        return self.sampler.items()

    @property
    def longest_row(self) -> int:
        corpora = [self.train, *self.evaluation.values()]
        return max(int(each.lengths.max()) for each in corpora)

    @property
    def stop_tokens(self) -> list[str]:
        """The tokens in which trained replies and documents end."""
        return sorted({token for part in self.parts for token in part.findings.subjects(Kind.STOP)})

    @property
    def prompt_form(self) -> str | None:
        """How prompts were written, if all were alike. `generate` then writes its own so."""
        forms = {form for part in self.parts for form in part.findings.subjects(Kind.FORM)}
        return forms.pop() if len(forms) == 1 else None

    def too_little(self) -> Diagnostic | None:
        if self.epoch_size >= self.global_batch:
            return None
        have = counted(self.epoch_size, "pack" if self.sampler.pack_tokens else "row")
        return _too_little(self.parts, "one step", have, self.global_batch)

    def with_global_batch(self, global_batch: int) -> Self:
        return replace(self, sampler=replace(self.sampler, global_batch=global_batch))

    def last_step(self, epochs: float, state: Mapping[str, Any]) -> int:
        return self.sampler.last_step(epochs, Position(**state))

    def epochs_done(self, state: Mapping[str, Any]) -> float:
        return self.sampler.epochs_done(Position(**state))

    def start_of_epoch(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the state from which the epoch under way would begin again."""
        return {**state, "offset": 0}

    def first_step_rows(self) -> list[TokenRow]:
        items, _ = next(self.sampler.steps_from(Position()))
        return self.train.read(np.concatenate(items))

    def eval_rows(self, count: int | None = None) -> list[TokenRow]:
        """Returns the first `count` rows, or all. The evaluation sets take turns."""
        sets = [each.read(range(len(each))[:count]) for each in self.evaluation.values()]
        return [row for row in chain(*zip_longest(*sets)) if row][:count]

    def step_lengths(self, last_step: int) -> tuple[list[np.ndarray], np.ndarray, int]:
        """Returns the lengths in a run's heaviest steps and in a typical one, and its tokens."""
        sampler, lengths = self.sampler, self.train.lengths
        steps = sampler.heaviest_steps(Position(), last_step)
        heaviest = [np.array([lengths[item].sum() for item in step]) for step in steps]
        rows = np.sort(lengths[sampler.mixture.epoch(sampler.seed, 0)])
        count = max(round(len(rows) * min(self.global_batch / self.epoch_size, 1)), 1)
        typical = rows[((np.arange(count) + 0.5) * len(rows) / count).astype(int)]
        epochs = last_step / math.ceil(self.epoch_size / self.global_batch)
        return heaviest, typical, round(epochs * rows.sum(dtype=np.int64))

    def audit(self, state: Mapping[str, Any], last_step: int, rows: int | None) -> dict[str, Any]:
        """Returns what a dry run shows, with `rows` samples or else a few of each source."""
        start, sampler = Position(**state), self.sampler
        lengths = np.percentile(self.train.lengths, list(_PERCENTILES.values()), method="nearest")
        return {
            **_counts(self.train),
            "lengths": dict(zip(_PERCENTILES, lengths.tolist(), strict=True)),
            "packs": sampler.items(start) if sampler.pack_tokens else None,
            "eval_rows": sum(map(len, self.evaluation.values())),
            "global_batch": self.global_batch,
            "first_step": start.step + 1,
            "steps": last_step,
            "sources": list(_audit_sources(self.parts, sampler.mixture)),
            "samples": [
                {"input_ids": ids.tolist(), "labels": labels.tolist()}
                for ids, labels in self.train.read(_sampled_rows(sampler.mixture.sizes, rows))
            ],
        }


def cache_folder(cache_dir: str | None) -> Path:
    return Path(cache_dir or datasets.config.HF_DATASETS_CACHE, "fsdp-launcher")


def load_data(
    selection: Selection,
    options: DataOptions,
    config: TokenizeConfig,
    cache: Path,
    global_batch: int,
    seed: int,
) -> RunData:
    check_template_arguments(options, config.tokenizer, config.template_name)
    remarks, loaded = list(selection.remarks()), _load_alike(selection, config, cache)
    for part in loaded:
        remarks += part.findings.remarks(part.name, config.template_name, config.max_length)
    remarks = list(dict.fromkeys(remarks))
    parts, tests = loaded[: len(selection.train)], loaded[len(selection.train) :]
    evaluation = {name: each.corpus for name, each in zip(selection.held_out, tests, strict=True)}
    if options.holds_out:
        parts, evaluation = _hold_out(parts, options)
    for purpose, group in {"training": parts, "evaluation": tests}.items():
        if empty := [part for part in group if not len(part.corpus)]:
            raise LauncherError(_too_little(empty, purpose, "0 rows", 1), *remarks)
    remarks += _check_options_apply(options, loaded)

    train = Corpus.join([part.corpus for part in parts])
    mixture = Mixture(tuple(len(part.corpus) for part in parts), tuple(options.weights()))
    pack_tokens = config.max_length if options.packing else 0
    sampler = Sampler(mixture, global_batch, seed, train.lengths, pack_tokens)
    if len(mixture.weights) > 1:
        for part, share, repeats in zip(parts, mixture.shares, mixture.repeats, strict=True):
            message = f"{part.name} is {share:.1%} of the mixture"
            remarks.append(note("mixture", f"{message}, and repeats {repeats:.3g} times an epoch"))
    outgrows_the_model = any(part.findings.count(Kind.BEYOND) for part in loaded)
    return RunData(parts, train, sampler, evaluation, tuple(remarks), outgrows_the_model)


def check_template_arguments(options: DataOptions, tokenizer: Any, template: str) -> None:
    if not tokenizer.chat_template:
        return
    for name in options.chat_template_kwargs or {}:
        if is_reserved(tokenizer, name) or not reads(tokenizer, name):
            message = f"chat_template_kwargs: {template} has no argument {name}"
            raise LauncherError.of("cannot-work", message, options.origin("chat_template_kwargs"))


def _load_alike(selection: Selection, config: TokenizeConfig, cache: Path) -> list[Part]:
    """Reads each source, and again where the training data as a whole calls for another way."""

    def load(source: DataSource, how: TokenizeConfig) -> Part:
        return Part(source.name, source.listing, *load_corpus(source, how, cache))

    sources = [*selection.train, *selection.held_out.values()]
    parts = [load(source, config) for source in sources]
    trained = parts[: len(selection.train)]
    # If Alpaca data is trained on as chats, all the run's other Alpaca data becomes chats too.
    as_chats = any(part.findings.subjects(Kind.ALPACA_AS) == ["chat"] for part in trained)
    # Each source of text leaves less than a block over, which adds up over many short ones.
    left_over = sum(part.findings.count(Kind.TAIL) for part in trained)
    kept = sum(int(part.corpus.lengths.sum()) for part in trained)
    keeps_left_over = left_over > max(config.max_length, _MOST_LEFT_OVER * (kept + left_over))
    for index, (source, part) in enumerate(zip(sources, parts, strict=True)):
        how = replace(
            config,
            alpaca_has_history=as_chats and "plain" in part.findings.subjects(Kind.ALPACA_AS),
            keeps_left_over=keeps_left_over and part.findings.count(Kind.TAIL) > 0,
        )
        if how.alpaca_has_history or how.keeps_left_over:
            parts[index] = load(source, how)
    return parts


def _hold_out(parts: list[Part], options: DataOptions) -> tuple[list[Part], dict[str, Corpus]]:
    """Returns the parts without their held-out rows, and those rows by a short name."""
    sizes = [len(part.corpus) for part in parts]
    share = options.eval_fraction or options.eval_rows / max(sum(sizes), 1)
    names, kept, evaluation = short_names([part.name for part in parts]), [], {}
    for name, part, count in zip(names, parts, rows_to_hold_out(sizes, share), strict=True):
        rest, held = part.corpus.split(count)
        kept.append(replace(part, corpus=rest))
        if len(held):
            evaluation[name] = held
    return kept, evaluation


def rows_to_hold_out(sizes: Sequence[int], share: float) -> list[int]:
    """Counts each source's held-out rows: one at least, if the total then stays near `share`."""
    exact = np.array(sizes) * share
    wanted = max(round(exact.sum()), 1)
    rounded = np.maximum(exact.round(), 1).astype(int)
    spare = np.maximum(np.array(sizes) - 1, 0)  # a source must keep a row to train on
    is_near = abs(rounded.sum() - wanted) <= max(2, wanted / 5)
    if (is_near and (rounded <= spare).all()) or wanted > spare.sum():
        return rounded.tolist()
    held = np.minimum(exact.astype(int), spare)
    shuffled = np.random.default_rng(0).permutation(len(sizes))  # which breaks ties evenly
    for _ in range(wanted - held.sum()):
        owed = np.where(held < spare, exact - held, -np.inf)
        held[shuffled[owed[shuffled].argmax()]] += 1
    return held.tolist()


def _check_options_apply(options: DataOptions, parts: list[Part]) -> Iterator[Diagnostic]:
    """Refuses the options that no row takes, and yields a note for one that may be idle."""
    applied = {key for part in parts for key in part.findings.subjects(Kind.APPLIED)}
    errors = []
    for key, rows in _FOR_SOME_ROWS.items():
        if getattr(options, key) != options.declarations[key].default and key not in applied:
            message = f"--{key} has no effect: it is for {rows}, and the data has none"
            errors.append(error("cannot-work", message, options.origin(key)))
    if errors:
        raise LauncherError(*errors)
    # This one is not refused, since a converted recipe gives it for data of any shape.
    if options.completion_only_loss is not None and "completion_only_loss" not in applied:
        message = "completion_only_loss has no effect: no row has a prompt and a completion"
        yield note("no-effect", message, options.origin("completion_only_loss"))


def _too_little(parts: list[Part], purpose: str, have: str, needed: int) -> Diagnostic:
    names = ", ".join(part.name for part in parts)
    message = f"too little data for {purpose}: {names} gives {have}, and it takes {needed}"
    hint = "add data, hold out less, or lower the batch size (or, for plain text, --max_length)"
    if unlabelled := sum(part.findings.count(Kind.UNLABELLED) for part in parts):
        message += f"; {counted(unlabelled, 'row')} had no label"
        if any(part.findings.count(Kind.CUT) for part in parts):
            hint = "raise --max_length, so that prompts leave room"
    return error("too-little-data", message, hint=hint)


def _counts(corpus: Corpus) -> dict[str, int]:
    tokens, trained = int(corpus.lengths.sum()), int(corpus.labels.sum())
    return {
        "rows": len(corpus),
        "tokens": tokens,
        "trained_tokens": trained,
        "context_tokens": tokens - trained,
    }


def _audit_sources(parts: list[Part], mixture: Mixture) -> Iterator[dict[str, Any]]:
    for part, share, repeats in zip(parts, mixture.shares, mixture.repeats, strict=True):
        yield {
            "path": part.name,
            **_counts(part.corpus),
            "share": float(share),
            "repeats": float(repeats),
            "stop_tokens": part.findings.subjects(Kind.STOP),
            "files": list(map(str, part.listing.files)),
            "passed_over": {str(path): why for path, why in part.listing.passed_over.items()},
        }


def _sampled_rows(sizes: Sequence[int], rows: int | None) -> list[int]:
    if rows is not None:
        return list(range(min(rows, sum(sizes))))
    firsts = zip(accumulate(sizes, initial=0), sizes, strict=False)
    return [first + row for first, size in firsts for row in range(min(size, _ROWS_OF_EACH_SOURCE))]
