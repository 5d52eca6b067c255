"""A run's data to train and to evaluate on, and all that the rest of the launcher may ask of it."""

import hashlib
import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, Self

import datasets
import numpy as np

from launcher.config.recipe import DataOptions
from launcher.data.blend import Blend, CachedFeed, Cursor, Feed
from launcher.data.cache import TokenCache, Tokenized
from launcher.data.chat.template import is_reserved, reads
from launcher.data.corpus import Corpus
from launcher.data.files import Listing, companions_of
from launcher.data.findings import Findings, Kind
from launcher.data.orders import Endless, Epochs, Order, pace_of
from launcher.data.rows import TokenRow
from launcher.data.sampler import Mixture, Sampler
from launcher.data.sources import DataSource, Selection, short_names
from launcher.data.stream import Stream
from launcher.data.token_files import TokenFiles, check_tokenizer, open_shards
from launcher.data.tokenize import TokenizeConfig
from launcher.diagnostics import Diagnostic, LauncherError, error, note
from launcher.terminal import counted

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
    """One source of the training data, in the way in which it is read."""

    name: str
    listing: Listing
    rows: Corpus | TokenFiles | Stream
    findings: Findings

    @cached_property
    def feed(self) -> Feed:
        return CachedFeed(self.rows) if isinstance(self.rows, Corpus) else self.rows

    @property
    def size(self) -> int | None:
        """The number of its rows, which a stream does not know."""
        return None if isinstance(self.rows, Stream) else len(self.rows)

    @cached_property
    def mean_labels(self) -> float:
        return float(self.feed.sample().labels.mean())


@dataclass(frozen=True)
class RunData:
    """A run's tokenized rows and their order. A `state` is a `DataLoader`'s state dict.

    `parts`, `evaluation` and the orders are for `data/` alone.
    """

    parts: list[Part]
    weights: tuple[float, ...]
    global_batch: int
    seed: int
    pack_tokens: int
    evaluation: dict[str, Corpus | TokenFiles]  # by a short name
    remarks: tuple[Diagnostic, ...]
    outgrows_the_model: bool  # whether it has a token past the model's vocabulary

    def order(self, state: Mapping[str, Any]) -> Order:
        return self._epochs if self._is_cached and "stage" not in state else self._endless

    @cached_property
    def train(self) -> Corpus:
        """The rows of all cached sources."""
        return Corpus.join([part.rows for part in self.parts if isinstance(part.rows, Corpus)])

    @cached_property
    def mixture(self) -> Mixture:
        return Mixture(tuple(part.size or 1 for part in self.parts), self.weights)

    @cached_property
    def token_shares(self) -> np.ndarray:
        """Each source's share of the trained tokens, and so of the loss."""
        labels = self.mixture.shares * [part.mean_labels for part in self.parts]
        return labels / labels.sum()

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the training tokens, and of all that decides their order but the seed."""
        tokens: Any = self.train.digest if self._is_cached else self._keys
        shares = None
        if len(self.weights) > 1:
            shares = [self.mixture.sizes, self.mixture.shares.round(12).tolist()]
        if self._is_cached and not (shares or self.pack_tokens):
            return tokens
        described = json.dumps([tokens, shares, self.pack_tokens])
        return hashlib.sha256(described.encode()).hexdigest()

    @property
    def eval_fingerprint(self) -> str:
        return " ".join(corpus.digest for corpus in self.evaluation.values())

    @property
    def eval_label_counts(self) -> dict[str, int]:
        """The number of labels in each evaluation set, by its name."""
        return {name: int(corpus.labels.sum()) for name, corpus in self.evaluation.items()}

    @cached_property
    def source_names(self) -> list[str]:
        """The short names by which metrics know the sources."""
        return short_names([part.name for part in self.parts])

    @property
    def has_several_sources(self) -> bool:
        return len(self.parts) > 1 or len(self.evaluation) > 1

    @property
    def files(self) -> list[Path]:
        """The local files that are trained on."""
        return [f for part in self.parts for f in part.listing.files if isinstance(f, Path)]

    @property
    def epoch_size(self) -> int | None:
        """The number of rows in the first epoch, or of packs. With a stream, it is unknown."""
        return self.order({}).size({})

    @property
    def longest_row(self) -> int:
        """The length of the longest row, as far as it is known: a stream may bring a longer one."""
        known = [*(part.feed.sample() for part in self.parts), *self.evaluation.values()]
        return max(int(each.lengths.max()) for each in known)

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
        if (size := self.epoch_size) is None or size >= self.global_batch:
            return None
        have = counted(size, "pack" if self.pack_tokens else "row")
        return _too_little(self.parts, "one step", have, self.global_batch)

    def with_global_batch(self, global_batch: int) -> Self:
        return replace(self, global_batch=global_batch)

    def last_step(self, epochs: float, state: Mapping[str, Any]) -> int:
        return self.order(state).last_step(epochs, state)

    def step_at(self, tokens: int, state: Mapping[str, Any]) -> int:
        """Returns the step by which a run will have seen so many tokens, at its mean so far.

        It follows from the state alone, so it is the same after a resume. It is right in the end.
        """
        step, seen = state.get("step", 0), state.get("tokens", 0)
        first_step, first_seen, estimate = pace_of(state, self.order(state).tokens_a_step)
        mean = (seen - first_seen + estimate) / (step - first_step + 1)
        if (left := tokens - seen) > 0:
            return step + max(math.ceil(left / mean - 0.1), 1)  # an epoch's short step skews it
        return step

    def at_its_pace(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the state with what `step_at` needs to give the same answer after a resume."""
        return {**state, "pace": pace_of(state, self.order(state).tokens_a_step)}

    def epochs_done(self, state: Mapping[str, Any]) -> float | None:
        return self.order(state).epochs_done(state)

    def start_of_epoch(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the state from which the epoch under way would begin again."""
        return {**state, "offset": 0}

    def sources_at(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Returns each source's name, files and cursor by its key, also of earlier stages."""
        known = state.get("stage", {}).get("sources", {}) | self._described
        cursors = self.order(state).cursors(state)
        return {key: each | {"cursor": cursors.get(key)} for key, each in known.items()}

    def next_stage(self, state: Mapping[str, Any], sources: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the state from which this data takes over, given `sources_at` of the old data."""
        known = {key: {**each, "cursor": None} for key, each in sources.items()}
        cursors: dict[str, Cursor] = {
            k: each["cursor"] for k, each in sources.items() if each["cursor"]
        }
        counts = {key: state[key] for key in ("step", "tokens")}
        return counts | {"stage": counts | {"sources": known}, "cursors": cursors}

    def first_step_rows(self) -> list[TokenRow]:
        with self.order({}).steps_from({}, None) as steps:
            step, _ = next(steps)
        return step.rows.read(step.numbers)

    def eval_rows(self, count: int | None = None) -> list[TokenRow]:
        """Returns the first `count` rows, or all. The evaluation sets take turns."""
        sets = [each.read(range(len(each))[:count]) for each in self.evaluation.values()]
        return [row for row in chain(*zip_longest(*sets)) if row][:count]

    def step_lengths(self, last_step: int) -> tuple[list[np.ndarray], np.ndarray, int]:
        """Returns the lengths in a run's heaviest steps and in a typical one, and its tokens."""
        order = self.order({})
        steps = order.heaviest_steps({}, last_step)
        heaviest = [np.array([s.rows.lengths[item].sum() for item in s.items]) for s in steps]
        return heaviest, order.typical_lengths(), round(last_step * order.tokens_a_step)

    @property
    def _is_cached(self) -> bool:
        return all(isinstance(part.rows, Corpus) for part in self.parts)

    @cached_property
    def _keys(self) -> list[str]:
        """A key for each source, which follows its tokens and not its path."""
        seen: Counter[str] = Counter()
        keys = []
        for digest in (part.feed.digest[:16] for part in self.parts):
            keys.append(f"{digest}.{seen[digest]}")  # a source may be listed twice
            seen[digest] += 1
        return keys

    @cached_property
    def _described(self) -> dict[str, dict[str, Any]]:
        """Each source's name, and a short checksum of each of its files' paths."""

        def address(name: object) -> str:
            return str(Path(str(name)).absolute() if os.path.exists(str(name)) else name)

        def described(part: Part) -> dict[str, Any]:
            files = (hashlib.sha256(os.fsencode(address(each))) for each in part.listing.files)
            marks = [each.hexdigest() for each in files]
            if isinstance(part.rows, Stream):  # by which it is known under other names too
                marks.append(part.rows.sample_digest)
            return {"name": address(part.name), "files": " ".join(each[:12] for each in marks)}

        return dict(zip(self._keys, map(described, self.parts), strict=True))

    @cached_property
    def _epochs(self) -> Epochs:
        sampler = Sampler(
            self.mixture, self.global_batch, self.seed, self.train.lengths, self.pack_tokens
        )
        return Epochs(sampler, self.train, self._keys)

    @cached_property
    def _endless(self) -> Endless:
        feeds = {key: part.feed for key, part in zip(self._keys, self.parts, strict=True)}
        blend = Blend(feeds, self.mixture.shares, self.global_batch, self.seed, self.pack_tokens)
        is_counted = all(part.size for part in self.parts)
        return Endless(blend, sum(self.mixture.sizes) if is_counted else None)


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
    _check_streams(selection, options)
    remarks = list(selection.remarks())
    loaded = _load_alike(selection, config, TokenCache(cache), remarks)
    for part in loaded:
        remarks += part.findings.remarks(part.name, config.template_name, config.max_length)
    remarks = list(dict.fromkeys(remarks))
    parts, tests = loaded[: len(selection.train)], loaded[len(selection.train) :]
    evaluation: dict[str, Any] = dict(zip(selection.held_out, (e.rows for e in tests), strict=True))
    if options.holds_out:
        parts, evaluation = _hold_out(parts, options)
    for purpose, group in {"training": parts, "evaluation": tests}.items():
        if empty := [part for part in group if not len(part.feed.sample().lengths)]:
            raise LauncherError(_too_little(empty, purpose, "0 rows", 1), *remarks)
    remarks += _check_options_apply(options, loaded)

    pack_tokens = config.max_length if options.packing else 0
    outgrows_the_model = any(part.findings.count(Kind.BEYOND) for part in loaded)
    order = (tuple(options.weights()), global_batch, seed, pack_tokens)
    data = RunData(parts, *order, evaluation, (), outgrows_the_model)
    return replace(data, remarks=(*remarks, *_shares_of_a_mixture(data)))


def _check_streams(selection: Selection, options: DataOptions) -> None:
    """Refuses what needs the number of a stream's rows."""
    if not (streams := [each for each in selection.train if each.is_streamed]):
        return
    problem = None
    if options.holds_out:
        problem = "has no rows to hold out", "give the evaluation data as --eval_data"
    elif any(each.max_rows for each in streams):
        problem = "cannot take max_rows", "give that source `streaming: false`, or fewer files"
    elif len(selection.train) > 1 and not options.weights():
        problem = "has no size by which to mix it with the others", "pass --data_weights"
    if problem:
        message = f"{streams[0].name} is streamed, and so {problem[0]}"
        raise LauncherError.of("cannot-work", message, hint=problem[1])


def _shares_of_a_mixture(data: RunData) -> Iterator[Diagnostic]:
    if len(data.weights) < 2:
        return
    shares = zip(data.mixture.shares, data.token_shares, data.mixture.repeats, strict=True)
    for part, (rows, tokens, repeats) in zip(data.parts, shares, strict=True):
        message = f"{part.name} is {rows:.1%} of the rows and {tokens:.1%} of the trained tokens"
        if all(each.size for each in data.parts):
            message += f", and repeats {repeats:.3g} times an epoch"
        yield note("mixture", message)


def check_template_arguments(options: DataOptions, tokenizer: Any, template: str) -> None:
    if not tokenizer.chat_template:
        return
    for name in options.chat_template_kwargs or {}:
        if is_reserved(tokenizer, name) or not reads(tokenizer, name):
            message = f"chat_template_kwargs: {template} has no argument {name}"
            raise LauncherError.of("cannot-work", message, options.origin("chat_template_kwargs"))


def _load_alike(
    selection: Selection, config: TokenizeConfig, cache: TokenCache, remarks: list[Diagnostic]
) -> list[Part]:
    """Reads each source, and again where the training data as a whole calls for another way."""
    sources, parts = [*selection.train, *selection.held_out.values()], list[Part]()
    cached: dict[int, Tokenized] = {}
    for index, source in enumerate(sources):
        if source.listing.holds_tokens:
            rows: Any = _token_files(source, config, remarks)
            findings = Findings()
        elif source.is_streamed:
            findings = (rows := Stream.of(source, config)).findings
        else:
            rows, findings = cached.setdefault(index, cache.load(source, config)).corpus()
        parts.append(Part(source.name, source.listing, rows, findings))
    trained = [parts[index] for index in cached if index < len(selection.train)]
    # If Alpaca data is trained on as chats, all the run's other Alpaca data becomes chats too.
    as_chats = any(part.findings.subjects(Kind.ALPACA_AS) == ["chat"] for part in trained)
    # Each source of text leaves less than a block over, which adds up over many short ones.
    left_over = sum(part.findings.count(Kind.TAIL) for part in trained)
    kept = sum(int(part.feed.sample().lengths.sum()) for part in trained)
    keeps_left_over = left_over > max(config.max_length, _MOST_LEFT_OVER * (kept + left_over))
    for index, tokenized in cached.items():
        part = parts[index]
        if becomes_chats := as_chats and "plain" in part.findings.subjects(Kind.ALPACA_AS):
            tokenized = cache.load(sources[index], replace(config, alpaca_has_history=True))
        if becomes_chats or (keeps_left_over and part.findings.count(Kind.TAIL)):
            rows, findings = tokenized.corpus(keeps_left_over=keeps_left_over)
            parts[index] = replace(part, rows=rows, findings=findings)
    return parts


def _token_files(
    source: DataSource, config: TokenizeConfig, remarks: list[Diagnostic]
) -> TokenFiles:
    shards = open_shards(source.files, companions_of(source.files))
    rows = TokenFiles.of(shards, config.max_length, config.vocabulary, source.max_rows)
    remarks += [*check_tokenizer(source.name, shards, config.tokenizer), *rows.remarks(source.name)]
    sample = rows.sample()
    sample.read(range(len(sample)))  # which refuses a token that the model does not have
    return rows


def _hold_out(parts: list[Part], options: DataOptions) -> tuple[list[Part], dict[str, Any]]:
    """Returns the parts without their held-out rows, and those rows by a short name."""
    sizes = [part.size or 0 for part in parts]
    share = options.eval_fraction or options.eval_rows / max(sum(sizes), 1)
    names, kept, evaluation = short_names([part.name for part in parts]), [], {}
    for name, part, count in zip(names, parts, rows_to_hold_out(sizes, share), strict=True):
        assert not isinstance(part.rows, Stream)
        rest, held = part.rows.split(count)
        kept.append(replace(part, rows=rest))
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
